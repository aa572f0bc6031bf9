"""Assembles a run's trainer from its components, whether they are local or remote, and runs it."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from burnish.algorithms.advantages import Scorers
from burnish.chat.chat_format import ChatFormat
from burnish.codecs.setup import resolve_codec_layers
from burnish.codecs.step_hook import CodecStepHook
from burnish.config.schema import Config
from burnish.data.position import DataPosition
from burnish.launch.episodes import open_episodes
from burnish.launch.fork import continue_data, restore_parent
from burnish.launch.inputs import RunInputs
from burnish.launch.prepare_tasks import PreparedTasks, make_response_encoder
from burnish.launch.provenance import Provenance
from burnish.protocols import Sampler, StepMetrics
from burnish.rewards.grading import Grader
from burnish.rollout.buffer import RolloutBuffer
from burnish.rollout.collector import RolloutCollector
from burnish.rollout.episode import EpisodeFactory
from burnish.runs.folder import RunFolder, open_folder
from burnish.runs.fork import Parent
from burnish.telemetry.progress import Progress
from burnish.training.context import LoopFunction, StepHook, Trainer, TrainingContext, TrainState
from burnish.training.custom_task_sampler import CustomTaskSampler
from burnish.training.offline import OfflineTrainer
from burnish.training.rl import RLTrainer
from burnish.training.signals import SignalHandler
from burnish.types import Metrics, Sampling


class RunComponents(NamedTuple):
    """The models, sampler, grader and tasks of a trainer. Some may be proxies for workers."""

    chat: ChatFormat
    architecture: Any
    """The model's `transformers` config."""
    tasks: PreparedTasks
    fingerprints: Mapping[str, str]
    models: Mapping[str, Any]
    """The `Learner` or `Scorer` of each role: "policy", "critic", "reference" and "teacher"."""
    sampler: Sampler
    grader: Grader
    step_metrics: StepMetrics


class PreparedRun(NamedTuple):
    """A run whose inputs have been checked, but whose models are not loaded yet."""

    config: Config
    inputs: RunInputs
    provenance: Provenance
    progress: Progress
    run_loop: LoopFunction
    lr_factors: Sequence[float] = ()
    """With the user's own schedule, each step's learning rate as a multiple of the peak."""
    parent: Parent | None = None
    """The run to start from, if this is a fork that has not been started before."""

    def resolve_config(self) -> "PreparedRun":
        """Fill in the settings that depend on the model. Call it before opening the run folder."""
        config = self.config
        return self._replace(config=resolve_codec_layers(config)) if config.codec.on else self

    @contextmanager
    def open_folder(self) -> Iterator[RunFolder]:
        """Open the run folder. For a resume, check that the settings, code and data still match.

        The models' fingerprints are checked later, once the models are loaded.
        """
        with open_folder(self.config) as folder:
            folder.check_inputs(self.provenance.identity(self.config, {}), self.provenance.code)
            yield folder

    def train(self, folder: RunFolder, signals: SignalHandler, components: RunComponents) -> None:
        """Restore the folder's last checkpoint, if any, and run the loop from there."""
        config, models = self.config, components.models
        hooks, tasks = self.inputs.hooks, components.tasks.train
        if hooks.task_sampler:
            tasks = CustomTaskSampler(tasks, hooks.task_sampler, config)
        state = TrainState(models["policy"], tasks, models.get("critic"), config.algorithm.kl_coef)
        scorers = Scorers(*map(models.get, ("reference", "critic", "teacher", "policy")))
        hook = CodecStepHook(config.codec, scorers) if config.codec.on else StepHook()
        context = TrainingContext(
            config,
            state,
            folder,
            self.progress,
            signals,
            components.step_metrics,
            hook,
            hooks.callbacks,
            self.lr_factors,
        )
        chat, max_seq_len = components.chat, components.tasks.max_seq_len
        vocab_size = components.architecture.get_text_config().vocab_size
        with open_episodes(config, self.inputs.env_spec, chat, max_seq_len, vocab_size) as episodes:
            trainer = self._build_trainer(context, components, scorers, episodes)
            self.run_loop(context, trainer, self._restore(folder, state, components))

    def _restore(self, folder: RunFolder, state: TrainState, components: RunComponents) -> Metrics:
        """Load the run's last checkpoint or, for a new fork, its parent's. Returns its metrics."""
        config, parent = self.config, self.parent
        identity = self.provenance.identity(config, components.fingerprints)
        if parent and not folder.resume_point.step:
            restore_parent(parent, config, identity, state)
            chat, architecture = components.chat, components.architecture
            fork = continue_data(parent, config, self.inputs, identity, state, chat, architecture)
            metrics = folder.begin_fork(identity, fork, parent.records, state)
        else:
            metrics = folder.begin(identity, self.provenance.code, state)
        if folder.fork:
            state.tasks.start_at(DataPosition(**folder.fork.data_position))
        return metrics

    def _build_trainer(
        self,
        context: TrainingContext,
        components: RunComponents,
        scorers: Scorers,
        episodes: EpisodeFactory | None,
    ) -> Trainer:
        config, chat, tasks = self.config, components.chat, components.tasks
        if self.inputs.algorithm is None:
            responses = make_response_encoder(config, components.architecture, chat)
            return OfflineTrainer(context, tasks.val, responses, scorers.reference)
        rollout = config.rollout
        limits = rollout.samples_per_prompt, rollout.max_new_tokens, rollout.stop
        sampler, grader = components.sampler, components.grader
        return RLTrainer(
            context,
            self.inputs.algorithm,
            tasks.val,
            Sampling(rollout.distribution, *limits, for_training=True),
            RolloutCollector(sampler, grader, chat, episodes, config.train.steps),
            scorers,
            tasks.max_seq_len if episodes else rollout.max_new_tokens,
            RolloutBuffer(rollout.max_lag, config.train.steps) if rollout.max_lag else None,
        )
