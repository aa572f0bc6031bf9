"""Sending the learner's weights to engines, and checking that they then sample as it would."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar
from uuid import uuid4

from burnish.config.schema import Config
from burnish.errors import SamplerLost, UserError
from burnish.launch.workers.team import Team
from burnish.model import files
from burnish.parallel.grid import reporters
from burnish.samplers.drafts import Piece
from burnish.samplers.engines.server import EngineServer
from burnish.samplers.fleet import Sent
from burnish.types import Request, Sampling, Trajectory

T = TypeVar("T")

_FOLDER = ".weights"
_PROBE, _PROBE_SAMPLES, _PROBE_TOKENS = (11, 12, 13, 14), 4, 8
_TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
"""Of the probe's mean gap in log-probs, in nats."""


class EngineWeights:
    def __init__(self, team: Team, config: Config, run: Path, direct: bool, dtype: str) -> None:
        self._team, self._config, self._direct = team, config, direct
        self._home = run / _FOLDER
        self._in_use: dict[EngineServer, Path] = {}
        # With any of these, it may compute in another type.
        other = config.engine.urls or config.engine.options or files.load_quantisation(config.model)
        self._tolerance = _TOLERANCE["bfloat16" if other else dtype]
        self.close()

    def __call__(self, servers: Sequence[EngineServer]) -> Sent:
        lost: dict[Any, SamplerLost] = {}
        size = self._send(servers, lost) if self._direct else self._publish(servers, lost)
        for server, probe in _on_each(servers, self._probe, lost).items():
            self._compare(server, probe)
        return Sent(size, lost)

    def close(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    def _publish(self, servers: Sequence[EngineServer], lost: dict[Any, SamplerLost]) -> int:
        folder = self._home / f"burnish-{uuid4().hex[:12]}"
        self._team.each("rank.publish", folder, patient=True)
        _on_each(servers, lambda server: server.load(folder), lost)
        self._in_use |= dict.fromkeys(servers, folder)
        for old in set(self._home.iterdir()) - set(self._in_use.values()):
            shutil.rmtree(old, ignore_errors=True)
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    def _send(self, servers: Sequence[EngineServer], lost: dict[Any, SamplerLost]) -> int:
        address, size = self._team.each("host.place")[0].address, 0
        for server in servers:
            link = f"{server.name}, start {server.starts}"
            try:
                with server.loading():
                    given = (link, server.client.url, address)
                    size, failure = self._team.each("rank.send_directly", *given, patient=True)[0]
                    if failure:
                        raise SamplerLost(
                            f"{server.name} took no weights: {failure}\nIf that persists, set "
                            "engine.transfer=storage."
                        )
            except SamplerLost as error:
                lost[server] = error
        return size

    def _probe(self, server: EngineServer) -> list[Trajectory]:
        pieces: list[Piece] = []
        sampling = Sampling(self._config.rollout.distribution, _PROBE_SAMPLES, _PROBE_TOKENS)
        server.generate([Request(_PROBE, (0,))], sampling, False, pieces.append, Future())
        return [Trajectory(_PROBE, (*p.tokens,), (*p.logprobs,), "", "", "stop", 0) for p in pieces]

    def _compare(self, server: EngineServer, probe: list[Trajectory]) -> None:
        scores = self._team.each("rank.models.policy.score", probe)
        scores = scores[reporters(self._config.parallel)[0]]
        ours = [x for score in scores for x in score.logprob.tolist()]
        theirs = [x for trajectory in probe for x in trajectory.logprobs]
        gap = fmean(abs(a - b) for a, b in zip(ours, theirs, strict=True))
        if not gap <= self._tolerance:
            raise UserError(
                f"After loading the learner's weights, {server.name} gives log-probs that are off "
                f"by {gap:.3g} on average. It may serve another model, have ignored the load, or "
                "give log-probs from before the temperature. See docs/engines.md."
            )


def _on_each(
    servers: Sequence[EngineServer], call: Callable[[EngineServer], T], lost: dict[Any, SamplerLost]
) -> dict[EngineServer, T]:
    """For all that are not `lost`, at once."""
    results = {}
    with ThreadPoolExecutor(len(servers), "burnish-engines") as threads:
        for server, done in [(s, threads.submit(call, s)) for s in servers if s not in lost]:
            try:
                results[server] = done.result()
            except SamplerLost as error:
                lost[server] = error
    return results
