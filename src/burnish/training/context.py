"""What the loop is given."""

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
    config: Config
    state: TrainState
    folder: RunFolder
    progress: Progress
    signals: SignalHandler

    @cached_property
    def watch(self) -> DiagnosisTracker:
        return DiagnosisTracker(self.config)


class Trainer(Protocol):
    """What a step is: `rl.py` has one kind, and `offline.py` the other."""

    def gather(self, step: int) -> Any:
        """What to learn from. This changes nothing, so it can be abandoned."""

    def learn(self, gathered: Any, step: int) -> Metrics:
        """If this raises `OutOfMemory` or `BrokenPart`, it has changed nothing either."""

    def evaluate(self, step: int) -> Metrics:
        """Empty if there is nothing held out."""


LoopFunction = Callable[[TrainingContext, Trainer, Metrics], None]
"""What is done with a run once it is set up: `loop.run`, or a trial of one step."""
