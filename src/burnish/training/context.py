"""What the training loop works with: the run's context, and the `Trainer` protocol."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

from burnish.config.schema import Config
from burnish.runs.folder import RunFolder
from burnish.telemetry.diagnoses import DiagnosisTracker
from burnish.telemetry.progress import Progress
from burnish.training.signals import SignalHandler
from burnish.training.state import TrainState
from burnish.types import Metrics


@dataclass(frozen=True)
class TrainingContext:
    """The objects that all steps of a run share."""

    config: Config
    state: TrainState
    folder: RunFolder
    progress: Progress
    signals: SignalHandler

    @cached_property
    def diagnoses(self) -> DiagnosisTracker:
        return DiagnosisTracker(self.config)


class Trainer(Protocol):
    """One kind of training step: `RLTrainer` in `rl.py`, or `OfflineTrainer` in `offline.py`."""

    def collect_batch(self, step: int) -> Any:
        """Return the step's training data. This changes no state, so it can be interrupted."""

    def update(self, batch: Any, step: int) -> Metrics:
        """Train on the batch, and return the step's metrics.

        If this raises `OutOfMemory` or `BrokenComponent`, no state has changed.
        """

    def evaluate(self, step: int) -> Metrics:
        """Return the metrics on the validation set, or nothing if there is no such set."""


LoopFunction = Callable[[TrainingContext, Trainer, Metrics], None]
"""Drives a run once it is set up: `loop.run`, or the doctor's one-step dry run."""
