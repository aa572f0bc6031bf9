"""The state, shared objects and interfaces of a training step."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from burnish.config.schema import Config
from burnish.data.task_sampler import TaskSampler
from burnish.protocols import Learner, PendingSave, StepMetrics
from burnish.runs.folder import RunFolder
from burnish.runs.formats import CRITIC, read_stamped, stamped
from burnish.telemetry.progress import Progress
from burnish.training.callbacks import Callbacks
from burnish.training.signals import SignalHandler
from burnish.types import Group, Metrics, Trajectory

_LOOP_FILE = "loop.json"

Responses = Sequence[Sequence[Trajectory]]
"""The responses to one task. Each is a sequence of trajectories."""


@dataclass
class TrainState:
    """The state that one training step passes to the next, which is all that a checkpoint holds."""

    policy: Learner
    tasks: TaskSampler
    """Chooses each step's tasks. It has state to save only if the config names a `task_sampler`."""
    critic: Learner | None = None
    kl_coef: float = 0.0
    """The current KL coefficient, which changes if `algorithm.kl_target` is set."""
    refills: int = 0
    """How many extra batches of tasks dynamic sampling has read. Step n reads batch n +
    `refills`."""

    def save(self, folder: Path) -> PendingSave | None:
        """Write a checkpoint to `folder`.

        If the writing continues in the background, this returns a function that waits for it to
        finish.
        """
        pending = [self.policy.save(folder)]
        if self.critic:
            (folder / CRITIC).mkdir()
            pending.append(self.critic.save(folder / CRITIC))
        self.tasks.save(folder)
        fields = {"kl_coef": self.kl_coef, "refills": self.refills}
        (folder / _LOOP_FILE).write_text(stamped(fields), encoding="utf-8")

        def finish() -> None:
            for wait in filter(None, pending):
                wait()

        return finish if any(pending) else None

    def restore(self, folder: Path) -> None:
        self.policy.restore(folder)
        if self.critic:
            self.critic.restore(folder / CRITIC)
        self.tasks.restore(folder)
        if (folder / _LOOP_FILE).exists():  # In format 1, a plain GRPO checkpoint has no such file.
            fields = read_stamped(folder / _LOOP_FILE)
            self.kl_coef, self.refills = float(fields["kl_coef"]), int(fields["refills"])

    def export(self, folder: Path) -> None:
        self.policy.export(folder)


class StepHook:
    """Callbacks that let a feature edit a step's data and metrics. The defaults do nothing."""

    def prepare_groups(self, groups: list[Group], step: int) -> list[Group]:
        """Return an RL step's rollout groups, with any changes, before the learner runs them."""
        return groups

    def prepare_responses(self, tasks: list[Responses], step: int) -> list[Responses]:
        """Return an offline step's responses, with any changes, before the learner runs them."""
        return tasks

    def finish_metrics(self, metrics: Metrics) -> Metrics:
        """Return the step's metrics, with any changes, before they are recorded."""
        return metrics


@dataclass(frozen=True)
class TrainingContext:
    """The objects that all steps of a run share."""

    config: Config
    state: TrainState
    folder: RunFolder
    progress: Progress
    signals: SignalHandler
    step_metrics: StepMetrics
    hook: StepHook
    callbacks: Callbacks
    lr_factors: Sequence[float]
    """With the user's own schedule, each step's learning rate as a multiple of the peak."""

    def learning_rate(self, step: int, peak: float) -> float:
        """Return the scheduled learning rate of `step`, for a model whose peak rate is `peak`."""
        from burnish.learner.optimizer import learning_rate  # This imports torch.

        if self.lr_factors:
            return peak * self.lr_factors[step - 1]
        return learning_rate(self.config.train.model_copy(update={"lr": peak}), step)


class Trainer(Protocol):
    """One kind of training step: `RLTrainer` in `rl.py`, or `OfflineTrainer` in `offline.py`."""

    def collect_batch(self, step: int) -> Any:
        """Return the step's training data.

        This must not change the `TrainState`, so that it is safe to interrupt.
        """

    def update(self, batch: Any, step: int) -> Metrics:
        """Train on the batch, and return the step's metrics.

        If this raises `OutOfMemory` or `BrokenComponent`, no state has changed.
        """

    def evaluate(self, step: int) -> Metrics:
        """Return the metrics on the validation set, or nothing if there is no such set."""


LoopFunction = Callable[[TrainingContext, Trainer, Metrics], None]
"""A function that runs the training loop: `loop.run`, or the dry run of `burnish doctor`."""
