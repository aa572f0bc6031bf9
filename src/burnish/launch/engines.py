"""Starts vLLM or SGLang servers for a run, or attaches to running ones."""

import importlib.util
import logging
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import Config
from burnish.distributed.parallel_dims import reporting_ranks
from burnish.distributed.rendezvous import LOOPBACK_INTERFACES
from burnish.errors import SamplerLost, UserError
from burnish.inference.engines.client import EngineClient
from burnish.inference.engines.process import ENGINE, EngineProcess, ManagedEngine, find_program
from burnish.inference.engines.protocol import (
    EngineLaunchSpec,
    EngineProtocol,
    TransferKind,
    as_arguments,
)
from burnish.inference.engines.sglang import Sglang
from burnish.inference.engines.vllm import Vllm
from burnish.launch.worker_roles import MODELS, RankSpec
from burnish.protocols import Learner
from burnish.types import Scores, Trajectory
from burnish.weight_sync import WeightTransfer
from burnish.weight_sync.vllm_ipc import IpcTransfer
from burnish.weight_sync.vllm_sglang import EngineTransfer
from burnish.weight_sync.vllm_sglang_broadcast import DirectTransfer
from burnish.workers.handle import WorkerGroup
from burnish.workers.node import environment_for_gpus
from burnish.workers.pool import WorkerPool
from burnish.workers.rpc_server import RPC_SERVER, RpcServer

log = logging.getLogger(__name__)

_PROTOCOLS: dict[str, EngineProtocol] = {"vllm": Vllm(), "sglang": Sglang()}
_ATTACH_SECONDS = 5
_MIN_CONTEXT_TOKENS = 16


def start_engines(
    stack: ExitStack,
    worker_pool: WorkerPool,
    ranks: WorkerGroup,
    spec: RankSpec,
    chat: ChatFormat,
    folder: Path,
    dtype: str,
) -> tuple[list[EngineClient], EngineTransfer]:
    """Start the servers, or attach to `engine.urls`. Returns them, and their weight transfer.

    The servers that this starts are stopped when `stack` closes.
    """
    config, on_gpus = spec.config, spec.device != "cpu"
    protocol, separate = _PROTOCOLS[config.rollout.engine], bool(config.separate_samplers)
    kind = _choose_transfer(config, on_gpus)
    engines: dict[str, ManagedEngine | str] = {f"at {url}": url for url in config.engine.urls}
    if not engines:
        max_length = max(spec.max_length, _MIN_CONTEXT_TOKENS)
        size, sleeps = config.engine.gpus if on_gpus else 0, on_gpus and not separate
        launch = EngineLaunchSpec(config.model, dtype, max_length, size, sleeps, kind)
        arguments = as_arguments(protocol.flags(launch), config.engine.options)
        command = [*(config.engine.command or protocol.command), *arguments]
        variable, protection = protocol.rendezvous_variable(command), protocol.protection(command)
        common = {**protocol.environment, **_engine_interfaces(kind == "broadcast", on_gpus)}
        common |= Vllm.ipc_environment if kind == "ipc" else {}
        for number, (slot, gpus) in enumerate(_engine_slots(config, worker_pool, ranks).items()):
            environment = common | (environment_for_gpus(gpus) if gpus else {})
            log_file = folder / f"logs/engine-{number}.log"
            create = ENGINE.create(
                EngineProcess, command, environment, variable, log_file, protection
            )
            engines[f"server {number}"] = own = ManagedEngine(worker_pool, slot, separate, create)
            stack.callback(own.stop)
        log.info("Starting %s. Its output is in %s.", protocol.title, folder / "logs")

    def score(probe: Sequence[Trajectory]) -> list[Scores]:
        scores = ranks.call_all(MODELS["policy"].rpc(Learner.score, probe))
        return scores[reporting_ranks(config.parallel)[0]]

    servers = [
        EngineClient(f"{protocol.title} {name}", protocol, config, chat, engine)
        for name, engine in engines.items()
    ]
    direct: dict[TransferKind, WeightTransfer[EngineClient]] = {
        "broadcast": DirectTransfer(ranks),
        "ipc": IpcTransfer(ranks, config.engine.gpus),
    }
    transfer = EngineTransfer(ranks, config, folder, direct.get(kind), dtype, score)
    stack.callback(transfer.close)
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
    return servers, transfer


def _engine_slots(config: Config, worker_pool: WorkerPool, ranks: WorkerGroup) -> dict[int, str]:
    """Choose the workers that start the servers. Returns a map from worker index to GPU list.

    A colocated server gets the comma-separated GPUs of `engine.gpus` neighboring ranks. For a
    server with its own worker, the list is an empty string, which means that worker's GPUs.
    """
    rank_count, size = len(ranks.workers), config.engine.gpus
    if config.separate_samplers:
        return dict.fromkeys(range(rank_count, len(worker_pool.slots)), "")
    locations, slots = ranks.call_all(RPC_SERVER.rpc(RpcServer.location)), {}
    for first in range(0, rank_count, size):
        shared = locations[first : first + size]
        if len({location.address for location in shared}) > 1:
            raise UserError(
                f"Ranks {first} to {first + size - 1} are on different nodes, so one server cannot "
                "share their GPUs. Lower `engine.gpus`, or set `placement.samplers`."
            )
        slots[first] = ",".join(location.gpus for location in shared if location.gpus)
    return slots


def _engine_interfaces(broadcast: bool, on_gpus: bool) -> dict[str, str]:
    """Return environment variables that bind an engine's NCCL and gloo traffic to the loopback.

    That is enough because all of an engine's ranks are on one node. But if weights arrive by
    `broadcast`, NCCL (or gloo on a CPU) must reach the learner's rank 0, so its variable is left as
    the worker has it.
    """
    interfaces = dict(LOOPBACK_INTERFACES)
    if broadcast:
        del interfaces["NCCL_SOCKET_IFNAME" if on_gpus else "GLOO_SOCKET_IFNAME"]
    return interfaces


def _is_in_this_environment(command: Sequence[str]) -> bool:
    """Whether the engine is installed beside Burnish, and so has the same torch and NCCL."""
    if not command:
        return True
    program = find_program(command[0])
    return program is not None and Path(program).absolute().parent == Path(sys.executable).parent


def _choose_transfer(config: Config, on_gpus: bool) -> TransferKind:
    """Choose how weights reach the engine, from `engine.transfer` and the run's placement.

    A direct transfer uses CUDA IPC if the engine shares the learner's GPUs, and otherwise a
    broadcast.
    """
    engine, is_vllm = config.engine, config.rollout.engine == "vllm"
    possible = not is_vllm or (on_gpus and importlib.util.find_spec("vllm"))
    if engine.transfer == "direct" and not possible:
        raise UserError(
            "engine.transfer=direct needs GPUs, and vLLM installed in the same Python environment "
            "as Burnish. Set engine.transfer=auto."
        )
    direct: TransferKind = "broadcast" if config.separate_samplers else "ipc"
    if engine.transfer != "auto":
        return direct if engine.transfer == "direct" else "storage"
    supported = possible and on_gpus and (is_vllm or config.separate_samplers)
    own = not engine.urls and _is_in_this_environment(engine.command)
    return direct if supported and own and not config.model.lora.rank else "storage"
