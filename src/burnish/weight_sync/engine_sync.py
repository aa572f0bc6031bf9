"""Sending the learner's weights to engines, and checking that they then sample as it would."""

import shutil
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, TypeVar
from uuid import uuid4

from burnish.config.schema import Config
from burnish.distributed.parallel_dims import reporters
from burnish.errors import SamplerLost, UserError
from burnish.inference.engines.server import EngineServer
from burnish.inference.partial_rollout import ResponseChunk
from burnish.inference.pool import SyncResult
from burnish.model import loading
from burnish.types import Distribution, Request, Sampling, Trajectory
from burnish.weight_sync.adapter_check import AdapterCheck
from burnish.weight_sync.direct_transfer import DirectTransfer
from burnish.workers.group import WorkerGroup

T = TypeVar("T")

_FOLDER = ".burnish-weights"
_PROBE, _PROBE_SAMPLES, _PROBE_TOKENS = (11, 12, 13, 14), 4, 8
_TOLERANCE = {"float32": 0.01, "bfloat16": 0.25}
"""Of the probe's mean gap in log-probs, in nats."""


class EngineWeights:
    def __init__(
        self,
        team: WorkerGroup,
        config: Config,
        run: Path,
        direct: DirectTransfer | None,
        dtype: str,
    ) -> None:
        self._team, self._config, self._direct = team, config, direct
        self._home = run / _FOLDER
        self._in_use: dict[EngineServer, Path] = {}
        greedy = Distribution(temperature=0)
        self._adapter_check = AdapterCheck(lambda server: _sample_probe(server, greedy, 1))
        # With any of these, it may compute in another type.
        other = (
            config.engine.urls or config.engine.options or loading.load_quantisation(config.model)
        )
        self._tolerance = _TOLERANCE["bfloat16" if other else dtype]
        self.close()

    def __call__(self, servers: Sequence[EngineServer]) -> SyncResult:
        lost: dict[Any, SamplerLost] = {}
        if self._direct:
            size = self._direct.size
            for server in servers:
                try:
                    self._direct.send(server)
                except SamplerLost as error:
                    lost[server] = error
        else:
            size = self._publish(servers, lost)
        for server, probe in _on_each(servers, self._probe, lost).items():
            self._compare(server, probe)
        return SyncResult(size, lost)

    def close(self) -> None:
        shutil.rmtree(self._home, ignore_errors=True)

    def _publish(self, servers: Sequence[EngineServer], lost: dict[Any, SamplerLost]) -> int:
        folder = self._home / f"burnish-{uuid4().hex[:12]}"
        self._team.each("rank.publish", folder, patient=True)
        _on_each(servers, lambda server: self._load(server, folder), lost)
        self._in_use |= dict.fromkeys(servers, folder)
        for old in set(self._home.iterdir()) - set(self._in_use.values()):
            shutil.rmtree(old, ignore_errors=True)
        return sum(file.stat().st_size for file in folder.glob("*.safetensors"))

    def _load(self, server: EngineServer, folder: Path) -> None:
        if self._config.model.lora.rank:
            self._adapter_check.run(server, folder)
        server.load(folder)

    def _probe(self, server: EngineServer) -> list[Trajectory]:
        pieces = _sample_probe(server, self._config.rollout.distribution, _PROBE_SAMPLES)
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


def _sample_probe(
    server: EngineServer, distribution: Distribution, samples: int
) -> list[ResponseChunk]:
    pieces: list[ResponseChunk] = []
    sampling = Sampling(distribution, samples, _PROBE_TOKENS)
    server.generate([Request(_PROBE, (0,))], sampling, False, pieces.append, Future())
    return pieces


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
