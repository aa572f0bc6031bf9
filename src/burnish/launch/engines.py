"""Starting or attaching to vLLM or SGLang servers, and keeping their weights the learner's."""

import importlib.util
import logging
import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from burnish.config.schema import Config
from burnish.distributed.rendezvous import LOOPBACK, LOOPBACK_INTERFACES
from burnish.errors import SamplerLost, UserError
from burnish.inference.engines.process import find_program
from burnish.inference.engines.protocol import EngineLaunchSpec, EngineProtocol, as_arguments
from burnish.inference.engines.relay import WorkerTransport
from burnish.inference.engines.server import EngineServer
from burnish.inference.engines.sglang import Sglang
from burnish.inference.engines.vllm import Vllm
from burnish.launch.learner_worker import RankSpec
from burnish.types import TokenIds
from burnish.weight_sync.direct_transfer import DirectTransfer
from burnish.weight_sync.engine_sync import EngineWeights
from burnish.workers.gpus import assigning
from burnish.workers.group import WorkerGroup
from burnish.workers.pool import WorkerPool
from burnish.workers.worker import WorkerError, WorkerRaised

log = logging.getLogger(__name__)

_DIALECTS: dict[str, EngineProtocol] = {"vllm": Vllm(), "sglang": Sglang()}
_ATTACH_SECONDS = 5
_STOP_SECONDS = 20
_SHORTEST_CONTEXT = 16


@dataclass
class _Owner:
    """A server's process is started by the worker in its seat, so it is on that seat's node."""

    crew: WorkerPool
    seat: int
    gpus: str | None
    """If they are not just its seat's."""
    command: Sequence[str]
    environment: Mapping[str, str]
    rendezvous_variable: str | None
    log: Path
    started: bool = False

    def start(self) -> tuple[str, WorkerTransport]:
        self.stop()
        if self.crew.workers[self.seat].failure and self.gpus is None:
            self.crew.start(self.seat)
        environment = {**self.environment, **(assigning(self.gpus) if self.gpus else {})}
        given = (self.command, environment, self.rendezvous_variable, self.log)
        self._call("burnish.inference.engines.process:EngineProcess", *given, keep="engine")
        self.started = True
        return self._call("engine.url"), WorkerTransport(self.crew.workers[self.seat])

    def node_address(self) -> str:
        return self._call("host.place").address

    def why_ended(self) -> str | None:
        return self._call("engine.why_ended")

    def stop(self) -> None:
        if self.started:
            self.started = False
            with suppress(WorkerError, TimeoutError):
                self.crew.workers[self.seat].call("engine.stop", lane="engine").result(
                    _STOP_SECONDS
                )

    def _call(self, target: str, *arguments: Any, **options: Any) -> Any:
        try:
            worker = self.crew.workers[self.seat]
            return worker.call(target, *arguments, lane="engine", **options).result()
        except WorkerError as error:
            ours = error.failure.as_ours() if isinstance(error, WorkerRaised) else None
            raise ours or SamplerLost(str(error)) from None


def start_engines(
    stack: ExitStack,
    crew: WorkerPool,
    team: WorkerGroup,
    briefing: RankSpec,
    end_tokens: TokenIds,
    folder: Path,
    dtype: str,
) -> tuple[list[EngineServer], EngineWeights]:
    """They are stopped when `stack` closes."""
    config, on_gpus = briefing.config, briefing.device != "cpu"
    dialect, shared = _DIALECTS[config.rollout.engine], not config.separate_samplers
    direct = _goes_directly(config, on_gpus)
    homes: dict[str, _Owner | str] = {f"{dialect.title} at {u}": u for u in config.engine.urls}
    if not homes:
        model = config.model
        launch = EngineLaunchSpec(
            str(model.name),
            model.revision,
            model.trust_remote_code,
            dtype,
            max(briefing.longest, _SHORTEST_CONTEXT),
            model.lora,
            config.engine.gpus if on_gpus else 0,
            shared and on_gpus,
            direct,
        )
        arguments = as_arguments(dialect.flags(launch), config.engine.options)
        command = [*(config.engine.command or dialect.command), *arguments]
        environment = {**dialect.environment, **_engine_interfaces(direct, on_gpus)}
        start = (command, environment, dialect.rendezvous_variable(command))
        for number, (seat, gpus) in enumerate(_seats(config, crew, team).items()):
            owner = _Owner(crew, seat, gpus, *start, folder / f"logs/engine-{number}.log")
            stack.callback(owner.stop)
            homes[f"{dialect.title} server {number}"] = owner
        log.info("Starting %s. Its output is in %s.", dialect.title, folder / "logs")

    def sender_address(server: EngineServer) -> str:
        home, address = homes[server.name], team.each("host.place")[0].address
        return LOOPBACK if isinstance(home, _Owner) and home.node_address() == address else address

    transfer = DirectTransfer(team, sender_address) if direct else None
    servers = [EngineServer(n, dialect, config, end_tokens, x, shared) for n, x in homes.items()]
    weights = stack.enter_context(closing(EngineWeights(team, config, folder, transfer, dtype)))
    threads = ThreadPoolExecutor(len(servers), "burnish-engines")
    for server in servers:
        stack.callback(server.close)
    seconds = _ATTACH_SECONDS if config.engine.urls else config.placement.timeout
    try:
        list(threads.map(lambda server: server.open(seconds), servers))
    except SamplerLost as error:
        raise UserError(str(error)) from None
    finally:
        threads.shutdown(wait=False)
    return servers, weights


def _seats(config: Config, crew: WorkerPool, team: WorkerGroup) -> dict[int, str | None]:
    """Where servers start. One that shares the learner's GPUs may take several ranks'."""
    ranks, size = len(team.workers), config.engine.gpus
    if config.separate_samplers:
        return dict.fromkeys(range(ranks, len(crew.seats)))
    places, seats = team.each("host.place"), dict[int, str | None]()
    for first in range(0, ranks, size):
        some = places[first : first + size]
        if len({place.address for place in some}) > 1:
            raise UserError(
                f"Ranks {first} to {first + size - 1} are on different nodes, so one server cannot "
                "share their GPUs. Lower `engine.gpus`, or set `placement.samplers`."
            )
        seats[first] = ",".join(place.gpus for place in some if place.gpus)
    return seats


def _engine_interfaces(direct: bool, on_gpus: bool) -> dict[str, str]:
    """Keep an engine's process groups on the loopback, since all its ranks are on one node.

    The backend of a direct transfer must reach the first rank, so it keeps the worker's setting.
    """
    interfaces = dict(LOOPBACK_INTERFACES)
    if direct:
        del interfaces["NCCL_SOCKET_IFNAME" if on_gpus else "GLOO_SOCKET_IFNAME"]
    return interfaces


def _is_in_this_environment(command: Sequence[str]) -> bool:
    """Whether the engine is installed beside Burnish, and so has the same torch and NCCL."""
    if not command:
        return True
    program = find_program(command[0])
    return program is not None and Path(program).absolute().parent == Path(sys.executable).parent


def _goes_directly(config: Config, on_gpus: bool) -> bool:
    engine = config.engine
    able = config.rollout.engine != "vllm" or (on_gpus and bool(importlib.util.find_spec("vllm")))
    if engine.transfer == "direct" and not able:
        raise UserError(
            "engine.transfer=direct needs GPUs, and vLLM installed beside Burnish. Use auto."
        )
    suited = on_gpus and config.separate_samplers and not (engine.urls or config.model.lora.rank)
    if engine.transfer == "auto":
        return able and bool(suited) and _is_in_this_environment(engine.command)
    return engine.transfer == "direct"
