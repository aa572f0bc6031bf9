"""The parts that a loop is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.config.schema import Config
from burnish.loops.signals import Signals
from burnish.rollouts.collector import Collector
from burnish.runs.folder import RunFolder
from burnish.telemetry.progress import Progress
from burnish.types import Learner, Question, Sampling, Scorer


@dataclass(frozen=True)
class Job:
    config: Config
    train: Sequence[Question]
    val: Sequence[Question]
    sampling: Sampling
    collector: Collector
    learner: Learner
    reference: Scorer | None
    folder: RunFolder
    progress: Progress
    signals: Signals
