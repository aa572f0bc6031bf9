"""The parts that a loop is given."""

from collections.abc import Sequence
from dataclasses import dataclass

from burnish.config.schema import Config
from burnish.data.questions import Questions
from burnish.loops.signals import Signals
from burnish.rollouts.collector import Collector
from burnish.runs.folder import RunFolder
from burnish.telemetry.progress import Progress
from burnish.types import Learner, Question, Sampling, Scorer


@dataclass(frozen=True)
class Job:
    config: Config
    train: Questions
    val: Sequence[Question]
    sampling: Sampling
    collector: Collector
    learner: Learner
    reference: Scorer | None
    folder: RunFolder
    progress: Progress
    signals: Signals

    @property
    def by_source(self) -> bool:
        """Whether there are several, so that each has its own metric."""
        lists = (self.config.data.train, self.config.data.val)
        return any(isinstance(sources, tuple) and len(sources) > 1 for sources in lists)
