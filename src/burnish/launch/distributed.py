"""A run whose models are in workers. The training loop stays in this process, the driver."""

import logging
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from burnish.algorithms.algorithm import Algorithm
from burnish.backends import find_backend
from burnish.chat.chat_format import ChatFormat
from burnish.config.schema import Config
from burnish.distributed.layouts import LayoutConstraints
from burnish.errors import BurnishError, LearnerLost, UserError, first_line, import_extra
from burnish.inference.pool import SamplerPool
from burnish.inference.replicas import SamplerReplica
from burnish.launch.engines import start_engines
from burnish.launch.inputs import RunInputs
from burnish.launch.prepare_tasks import check_model_settings, make_chat, prepare_tasks
from burnish.launch.provenance import fingerprint_model_files
from burnish.launch.proxies import ColocatedSampler, DedicatedSampler, RemoteLearner
from burnish.launch.run import PreparedRun, RunComponents
from burnish.launch.worker_roles import (
    ALGORITHM,
    LEARNER,
    LearnerWorker,
    ModelRole,
    RankSpec,
    make_algorithm,
)
from burnish.model import loading
from burnish.model.quantized_files import check_engine_support
from burnish.plugins.hook import Hook
from burnish.plugins.serialization import serialize_function
from burnish.rewards.grading import Grader
from burnish.runs.recovery import LOCK
from burnish.training.signals import SignalHandler
from burnish.types import Metrics
from burnish.weight_sync import WeightTransfer
from burnish.weight_sync.colocated import ColocatedTransfer
from burnish.weight_sync.dedicated import DedicatedTransfer
from burnish.workers.handle import WorkerGroup
from burnish.workers.local_launcher import LocalLauncher
from burnish.workers.node import require_shared_file
from burnish.workers.pool import Launcher, WorkerPool, WorkerSlot, worker_slots_for
from burnish.workers.remote_grading import make_remote_grading_pool
from burnish.workers.rpc import rpc
from burnish.workers.rpc_server import RPC_SERVER, RpcServer

log = logging.getLogger(__name__)


def run_distributed(run: PreparedRun) -> Path:
    """Start the workers, and train the models in them. Returns the run folder.

    If a learner rank dies, all workers are replaced, and training resumes from the last checkpoint.
    """
    architecture = loading.load_architecture(run.config.model)
    check_model_supported(run.config)
    run = run.resolve_config()
    config, inputs = run.config, run.inputs
    tokenizer = loading.load_tokenizer(config.model)
    generation = loading.load_generation(config.model)
    with run.open_folder() as folder:
        chat = make_chat(config, tokenizer, generation, inputs.env_spec)
        tasks = prepare_tasks(inputs.tasks, config, architecture, chat)
        check_model_settings(config, generation, chat)
        setup = WorkerSetup(config, chat, tasks.max_seq_len, inputs, inputs.hooks.optimizer)
        with attach_to_ray(config), SignalHandler() as signals, run.progress:
            for restarts in count():
                try:
                    with ExitStack() as stack:  # Closing the stack stops all the workers.
                        with signals.stoppable():
                            run.progress.set_phase("starting")
                            workers = setup.start(stack, folder.path, restarts)
                            grader = stack.enter_context(_make_grader(config, inputs, workers.pool))
                        _, ranks, fingerprints, models, sampler = workers
                        metrics = _DistributedStepMetrics(config, ranks, sampler, restarts)
                        components = RunComponents(
                            chat,
                            architecture,
                            tasks,
                            fingerprints,
                            models,
                            sampler,
                            grader,
                            metrics,
                        )
                        run.train(folder, signals, components)
                    break
                except LearnerLost as error:
                    if restarts == config.placement.max_restarts:
                        raise BurnishError(
                            f"{error}\nThe learner has been restarted {restarts} times "
                            "(`placement.max_restarts`). The same command resumes the run."
                        ) from None
                    log.warning("%s\nThe learner restarts from the last checkpoint.", error)
                folder = folder.reopen()
    return folder.path


def check_model_supported(config: Config) -> None:
    """Refuse a model that the backend, layout or engine cannot run, before workers start."""
    policy, teacher = loading.load_skeleton(config.model), None
    if config.algorithm.teacher and config.converts_weights:
        teacher = loading.load_skeleton(config.teacher)
    find_backend(config).check_supported(policy, teacher)
    LayoutConstraints(policy).validate_layout(config.parallel)
    if teacher and config.parallel.is_model_parallel:
        LayoutConstraints(teacher).validate_for_teacher(config.parallel)
    if config.rollout.engine != "builtin":
        check_engine_support(loading.load_architecture(config.model), bool(config.model.lora.rank))


class StartedWorkers(NamedTuple):
    """The running workers, with the driver's proxies for the models that they hold."""

    pool: WorkerPool
    ranks: WorkerGroup
    fingerprints: Mapping[str, str]
    models: Mapping[str, RemoteLearner]
    sampler: SamplerPool


@dataclass(frozen=True)
class WorkerSetup:
    """Starts a run's workers, both at the beginning of the run and after each restart."""

    config: Config
    chat: ChatFormat
    max_length: int
    """The most tokens in a prompt and its response."""
    inputs: RunInputs | None = None
    """The run's tasks, rewards and algorithm. None for a `burnish.Policy`, which has none."""
    optimizer: Hook | None = None
    """The user's own optimizer, if there is one."""

    def start(self, stack: ExitStack, folder: Path, restarts: int = 0) -> StartedWorkers:
        """Start the workers, the learner and the samplers. They stop when `stack` closes.

        vLLM and SGLang keep their logs and weights in `folder`.
        """
        config = self.config
        worker_pool, ranks, spec = self._start_workers(stack, folder, restarts)
        builtin, rank_count = config.rollout.engine == "builtin", len(ranks.workers)

        def replica_slots(start: int, stop: int) -> list[range]:
            size = config.parallel.sampler_tensor
            return [range(first, first + size) for first in range(start, stop, size)]

        dedicated_transfer = DedicatedTransfer(ranks)
        # Dedicated samplers are created first, so that they load while the learner does.
        dedicated = [
            DedicatedSampler(worker_pool, slots, dedicated_transfer, spec)
            for slots in replica_slots(rank_count, len(worker_pool.slots))
            if builtin
        ]
        fingerprints, roles, dtype = self._start_learner(ranks, spec)

        replicas: Sequence[SamplerReplica]
        transfer: WeightTransfer[Any]
        if not builtin:
            replicas, transfer = start_engines(
                stack, worker_pool, ranks, spec, self.chat, folder, dtype
            )
        elif dedicated:
            for sampler in dedicated:
                sampler.connect()
            replicas, transfer = dedicated, dedicated_transfer
        else:
            replicas = [ColocatedSampler(ranks, slots) for slots in replica_slots(0, rank_count)]
            transfer = ColocatedTransfer(ranks)
        sampler_pool = SamplerPool(replicas, self.chat, config.placement.max_restarts)
        stack.enter_context(closing(sampler_pool))

        group_size = 1 if config.algorithm.offline else config.rollout.samples_per_prompt
        sleep_samplers = (lambda: None) if config.separate_samplers else sampler_pool.sleep
        models: dict[str, RemoteLearner] = {
            role: RemoteLearner(ranks, config.parallel, role, group_size, sleep_samplers, transfer)
            for role in roles
        }
        return StartedWorkers(worker_pool, ranks, fingerprints, models, sampler_pool)

    def _start_workers(
        self, stack: ExitStack, folder: Path, restarts: int
    ) -> tuple[WorkerPool, WorkerGroup, RankSpec]:
        """Start all worker processes, and check that each can see the run and model folders."""
        config, slots = self.config, worker_slots_for(self.config)
        algorithm = self.inputs.algorithm if self.inputs else None
        # Each loss refers to the algorithm. Calls substitute the rank's own copy for it, so that
        # it is not sent with every update.
        substitutes = {id(algorithm): ALGORITHM} if algorithm else {}
        launcher = _make_launcher(config, slots, restarts > 0)
        worker_pool = WorkerPool(launcher, slots, config.placement.timeout, substitutes)
        stack.enter_context(closing(worker_pool))
        workers = [worker_pool.start(slot) for slot in range(len(slots))]
        ranks = WorkerGroup(workers[: config.parallel.ranks], config.converts_weights)
        locations = ranks.wait([w.call(RPC_SERVER.rpc(RpcServer.location)) for w in workers])
        machines = [location.machine for location in locations]
        spec = RankSpec(
            _config_for_workers(config, self.chat),
            self.max_length,
            launcher.device,
            launcher.rendezvous,
            max(map(machines.count, machines)),
        )
        run_files = [folder / LOCK] if self.inputs else []
        for file in (*run_files, *_model_files(spec.config)):
            ranks.wait([w.call(rpc(require_shared_file, file)) for w in workers])
        return worker_pool, ranks, spec

    def _start_learner(
        self, ranks: WorkerGroup, spec: RankSpec
    ) -> tuple[Mapping[str, str], list[ModelRole], str]:
        """Load the models on every rank. Returns their fingerprints, roles and compute dtype."""
        inputs = self.inputs
        algorithm = inputs.algorithm if inputs else None
        functions = _serialize_given_functions(algorithm, self.optimizer)
        if inputs:
            create = ALGORITHM.create(make_algorithm, spec.config, inputs.files, functions)
            ranks.call_all(create, may_stall=True)
        creations = [
            LEARNER.create(LearnerWorker, spec, rank, algorithm, functions)
            for rank in range(len(ranks.workers))
        ]
        ranks.call_per_rank(creations, may_stall=True)
        fingerprints, roles, dtype = ranks.call_all(LEARNER.rpc(LearnerWorker.describe))[0]
        # On a cluster, the workers may be the only ones to have the weight files.
        of_files = ranks.workers[0].call(rpc(fingerprint_model_files, spec.config), may_stall=True)
        return {**fingerprints, **ranks.wait([of_files])[0]}, roles, dtype


@dataclass(frozen=True)
class _DistributedStepMetrics:
    """Collects a step's metrics from the sampler pool and from the ranks."""

    config: Config
    ranks: WorkerGroup
    sampler_pool: SamplerPool
    restarts: int

    def begin(self, step: int) -> None:
        self.ranks.call_all(LEARNER.rpc(LearnerWorker.begin, step))

    def report(self) -> Metrics:
        sampling = {} if self.config.algorithm.offline else self.sampler_pool.report()
        totals = Counter[str]()
        for report in self.ranks.call_all(LEARNER.rpc(LearnerWorker.report)):
            totals.update(report)
        return {**sampling, "restarts/learner": self.restarts, **totals}


def _make_grader(config: Config, inputs: RunInputs, worker_pool: WorkerPool) -> Grader:
    """Build the run's grader. On Ray, its rewards run on the workers' nodes."""
    grading_pool = None
    if config.placement.ray:
        grading_pool = make_remote_grading_pool(worker_pool, config.grading, inputs.files)
    return Grader(inputs.rewards, config.grading, grading_pool)


def attach_to_ray(config: Config) -> AbstractContextManager[None]:
    """Connect to the Ray cluster within the block, if the run uses one."""
    if not config.placement.ray:
        return nullcontext()
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")  # Ray would print these events to stdout.
    import_extra("ray", "ray", "`placement.ray`")
    from burnish.workers.ray_launcher import attached

    return attached(config.placement.ray)


def _make_launcher(config: Config, slots: list[WorkerSlot], restarting: bool) -> Launcher:
    if not config.placement.ray:
        return LocalLauncher(config, slots)
    from burnish.workers.ray_launcher import RayLauncher

    return RayLauncher(config, slots, restarting)


def _config_for_workers(config: Config, chat: ChatFormat) -> Config:
    """Make the models' folders absolute, and replace a chat template's file with its text.

    A Ray worker has a different working directory, and its node may not have the template file.
    """

    def absolute(name: str | None) -> str | None:
        folder = Path(name or "").expanduser()
        return str(folder.absolute()) if name and folder.is_dir() else name

    template = absolute(config.model.chat_template)
    if template and isinstance(chat.tokenizer.chat_template, str):  # A model may have several.
        template = chat.tokenizer.chat_template
    lora = config.model.lora.model_copy(update={"adapter": absolute(config.model.lora.adapter)})
    changes = {key: absolute(getattr(config.model, key)) for key in ("name", "tokenizer")}
    model = config.model.model_copy(update=changes | {"chat_template": template, "lora": lora})
    algorithm = config.algorithm.model_copy(update={"teacher": absolute(config.algorithm.teacher)})
    return config.model_copy(update={"model": model, "algorithm": algorithm})


def _model_files(config: Config) -> list[Path]:
    folders = (Path(name) for name in (config.model.name, config.algorithm.teacher) if name)
    return [folder / "config.json" for folder in folders if (folder / "config.json").is_file()]


def _serialize_given_functions(
    algorithm: Algorithm | None, optimizer: Hook | None
) -> dict[str, bytes]:
    """Pickle the learner's functions, such as a loss, that were passed as Python objects."""
    serialized: dict[str, bytes] = {}
    parts = algorithm.parts if algorithm else ()
    for component in (*parts, *filter(None, [optimizer])):
        try:
            if component.is_given:
                serialized[component.name] = serialize_function(component.function)
        except Exception as error:
            raise UserError(
                f"{component.where} cannot be copied to the workers ({first_line(error)}). Put it "
                "in a file, and name it as file.py:function."
            ) from None
    return serialized
