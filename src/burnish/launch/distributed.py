"""A run whose models are in workers. The loop is the same, and stays in this process."""

import logging
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from burnish.algorithms.advantages import Scorers
from burnish.backends import find_backend
from burnish.chat.chat_format import ChatFormat
from burnish.codecs.coder import codec_metrics
from burnish.config.schema import Config
from burnish.distributed.layouts import LayoutConstraints
from burnish.errors import BurnishError, LearnerLost, UserError, first_line
from burnish.inference.pool import SamplerPool
from burnish.inference.replica_registry import SamplerReplica
from burnish.launch.build_steps import RunComponents, make_steps
from burnish.launch.codec_setup import with_boundaries
from burnish.launch.engines import start_engines
from burnish.launch.inputs import RunInputs
from burnish.launch.learner_worker import RankSpec
from burnish.launch.prepare_tasks import PreparedTasks, announce, make_chat, prepare_tasks
from burnish.launch.provenance import Provenance
from burnish.launch.remote_learner import RemoteLearner, Transfer
from burnish.launch.remote_samplers import (
    ColocatedSampler,
    DedicatedSampler,
    send_to_separate,
    wake_on_ranks,
)
from burnish.model import loading
from burnish.plugins.extras import import_extra
from burnish.plugins.serialization import serialize_function
from burnish.rewards.grading import Grader
from burnish.runs.folder import RunFolder, open_folder
from burnish.runs.ownership import LOCK
from burnish.telemetry.metrics import sums
from burnish.telemetry.progress import Progress
from burnish.training.context import LoopFunction, TrainingContext
from burnish.training.signals import SignalHandler
from burnish.training.state import TrainState
from burnish.types import Metrics
from burnish.workers.group import WorkerGroup
from burnish.workers.local_launcher import LocalLauncher
from burnish.workers.pool import Launcher, WorkerPool, WorkerSlot, worker_slots_for
from burnish.workers.remote_grading import spread_workers

log = logging.getLogger(__name__)


def run_distributed(
    config: Config,
    inputs: RunInputs,
    provenance: Provenance,
    progress: Progress,
    drive: LoopFunction,
) -> Path:
    """Train to the end, and return the run folder."""
    architecture = loading.load_architecture(config.model)
    _admit(config)
    tokenizer, generation = (
        loading.load_tokenizer(config.model),
        loading.load_generation(config.model),
    )
    config = with_boundaries(config)
    with open_folder(config) as folder:
        chat = make_chat(config, tokenizer, generation, inputs.setting)
        fitted = prepare_tasks(inputs.tasks, config, architecture, chat)
        announce(config, generation, chat)
        with _cluster(config), SignalHandler() as signals, progress:
            run = _Run(config, inputs, provenance, chat, architecture, fitted, progress, signals)
            for restarts in count():
                try:
                    run.attempt(folder, restarts, drive)
                    break
                except LearnerLost as error:
                    if restarts == config.placement.max_restarts:
                        raise BurnishError(
                            f"{error}\nThe learner has been restarted {restarts} times "
                            "(`placement.max_restarts`). The same command resumes the run."
                        ) from None
                    log.warning("%s\nThe learner restarts from the last checkpoint.", error)
                folder = RunFolder(folder.path, config)
    return folder.path


def _admit(config: Config) -> None:
    policy, teacher = loading.load_skeleton(config.model), None
    if config.algorithm.teacher and config.sharded:
        teacher = loading.load_skeleton(config.teacher)
    find_backend(config).admit(policy, teacher)
    LayoutConstraints(policy).refuse_if_impossible(config.parallel)
    if teacher and config.parallel.cuts_model:
        LayoutConstraints(teacher).refuse_for_teacher(config.parallel)


@dataclass(frozen=True)
class _Run:
    config: Config
    inputs: RunInputs
    provenance: Provenance
    chat: ChatFormat
    architecture: Any
    fitted: PreparedTasks
    progress: Progress
    signals: SignalHandler

    def attempt(self, folder: RunFolder, restarts: int, drive: LoopFunction) -> None:
        """With new workers, of which none is left when this ends."""
        config = self.config
        with ExitStack() as stack:
            with self.signals.stoppable():
                self.progress.doing("starting")
                fingerprints, state, parts = self._set_up(stack, folder.path, restarts)
            job = TrainingContext(config, state, folder, self.progress, self.signals)
            identity = self.provenance.identity(config, fingerprints)
            resumed = folder.begin(identity, self.provenance.code, state)
            drive(job, make_steps(job, self.inputs, self.fitted, parts), resumed)

    def _set_up(
        self, stack: ExitStack, folder: Path, restarts: int
    ) -> tuple[Mapping[str, str], TrainState, RunComponents]:
        config, algorithm, seats = self.config, self.inputs.algorithm, worker_slots_for(self.config)
        stand_ins = {id(algorithm): "algorithm"} if algorithm else {}
        crew = WorkerPool(
            _pool(config, seats, restarts > 0), seats, config.placement.timeout, stand_ins
        )
        stack.enter_context(closing(crew))
        workers = [crew.start(seat) for seat in range(len(seats))]
        team = WorkerGroup(workers[: config.parallel.ranks], config.sharded)
        places = team.wait([worker.call("host.place") for worker in workers])
        machines = [place.machine for place in places]
        crowd = max(map(machines.count, machines))
        pool, theirs = crew.pool, _with_whole_paths(config)
        briefing = RankSpec(theirs, self.fitted.longest, pool.device, pool.meeting, crowd)
        for file in (folder / LOCK, *_model_files(theirs)):
            team.wait([w.call("host.require", file) for w in workers])

        builtin = config.rollout.engine == "builtin"
        peers = config.parallel.sampler_tensor
        apart = range(len(team.workers), len(seats), peers) if builtin else ()
        separate = [DedicatedSampler(crew, range(n, n + peers), team, briefing) for n in apart]
        given = (theirs, self.inputs.files, _parcels(self.inputs))
        team.each(
            "burnish.launch.learner_worker:make_algorithm", *given, keep="algorithm", patient=True
        )
        ranks = [(briefing, rank, algorithm) for rank in range(len(team.workers))]
        team.map("burnish.launch.learner_worker:LearnerWorker", ranks, keep="rank", patient=True)
        fingerprints, roles, dtype = team.each("rank.describe")[0]
        # On a cluster, only the workers may have the weights.
        digesting = workers[0].call(
            "burnish.launch.provenance:fingerprint_model_files", theirs, patient=True
        )
        fingerprints |= team.wait([digesting])[0]

        servers: Sequence[SamplerReplica]
        transfer: Transfer
        if not builtin:
            ends = self.chat.end_tokens
            servers, transfer = start_engines(stack, crew, team, briefing, ends, folder, dtype)
        elif separate:
            for sampler in separate:
                sampler.connect()
            servers, transfer = separate, partial(send_to_separate, team)
        else:
            servers = [
                ColocatedSampler(team, range(n, n + peers))
                for n in range(0, len(team.workers), peers)
            ]
            transfer = partial(wake_on_ranks, team)
        fleet = SamplerPool(servers, self.chat, config.placement.max_restarts)
        stack.enter_context(closing(fleet))

        size = 1 if config.algorithm.offline else config.rollout.samples_per_prompt
        make_room = (lambda: None) if config.separate_samplers else fleet.sleep
        models = {
            role: RemoteLearner(team, config.parallel, role, size, make_room, transfer)
            for role in roles
        }
        state = TrainState(models["policy"], models.get("critic"), config.algorithm.kl_coef)
        scorers = Scorers(*map(models.get, ("reference", "critic", "teacher", "policy")))
        shipped = self.inputs.files
        graders = spread_workers(crew, config.grading, shipped) if config.placement.ray else None
        grader = stack.enter_context(Grader(self.inputs.rewards, config.grading, graders))
        gauges = _Gauges(config, team, fleet, restarts)
        parts = RunComponents(self.chat, self.architecture, fleet, scorers, grader, gauges)
        return fingerprints, state, parts


@dataclass(frozen=True)
class _Gauges:
    config: Config
    team: WorkerGroup
    fleet: SamplerPool
    restarts: int

    def begin(self, step: int) -> None:
        if self._on_ranks:
            self.team.each("rank.begin", step)

    def report(self) -> Metrics:
        sampling = {} if self.config.algorithm.offline else self.fleet.report()
        reports = self.team.each("rank.report") if self._on_ranks else []
        traffic, tally = (sums([report[n] for report in reports]) for n in range(2))
        return {
            **sampling,
            "restarts/learner": self.restarts,
            **{name: int(count) for name, count in traffic.items()},
            **codec_metrics(self.config.codec, tally),
        }

    @property
    def _on_ranks(self) -> bool:
        return self.config.parallel.pipeline > 1 or self.config.codec.on


def _cluster(config: Config) -> AbstractContextManager[None]:
    if not config.placement.ray:
        return nullcontext()
    os.environ.setdefault("RAY_SCHEDULER_EVENTS", "0")  # they would go to standard output
    import_extra("ray", "ray", "`placement.ray`")
    from burnish.workers.ray_launcher import attached

    return attached(config.placement.ray)


def _pool(config: Config, seats: list[WorkerSlot], again: bool) -> Launcher:
    if not config.placement.ray:
        return LocalLauncher(config, seats)
    from burnish.workers.ray_launcher import RayLauncher

    return RayLauncher(config, seats, again)


def _with_whole_paths(config: Config) -> Config:
    """A worker on a cluster has another working directory."""

    def whole(name: str | None) -> str | None:
        folder = Path(name or "").expanduser()
        return str(folder.absolute()) if name and folder.is_dir() else name

    model = config.model.model_copy(update={"name": whole(config.model.name)})
    algorithm = config.algorithm.model_copy(update={"teacher": whole(config.algorithm.teacher)})
    return config.model_copy(update={"model": model, "algorithm": algorithm})


def _model_files(config: Config) -> list[Path]:
    folders = (Path(name) for name in (config.model.name, config.algorithm.teacher) if name)
    return [folder / "config.json" for folder in folders if (folder / "config.json").is_file()]


def _parcels(inputs: RunInputs) -> dict[str, bytes]:
    """The parts of the algorithm that were passed from Python."""
    parcels: dict[str, bytes] = {}
    for part in inputs.algorithm.parts if inputs.algorithm else ():
        try:
            parcels |= {part.name: serialize_function(part.function)} if part.is_given else {}
        except Exception as error:
            raise UserError(
                f"{part.where} cannot be copied to the workers ({first_line(error)}). Put it in a "
                "file, and name it as file.py:function."
            ) from None
    return parcels
