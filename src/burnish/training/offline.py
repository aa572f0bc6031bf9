"""A step that learns from given responses: one update, on the next rows of the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from burnish.algorithms import offline
from burnish.algorithms.lr_schedule import learning_rate
from burnish.codecs.step_hook import stamped
from burnish.data.questions import TaskSampler
from burnish.telemetry.metrics import trained_on_metrics
from burnish.training.context import TrainingContext
from burnish.types import (
    Example,
    ExampleSegments,
    Loss,
    Metrics,
    Question,
    Scorer,
    Scores,
    StepMetrics,
    Task,
)


@dataclass(frozen=True)
class OfflineTrainer:
    job: TrainingContext
    train: TaskSampler
    val: Sequence[Question]
    responses: Callable[[Task], Any]
    """A task's one or two responses, each as trajectories."""
    reference: Scorer | None
    gauges: StepMetrics

    def gather(self, step: int) -> tuple[list[Example], Loss, int]:
        self.job.progress.doing("reading")
        self.gauges.begin(step)
        questions, skipped = self.train.ask(step, self.job.config.rollout.prompts_per_step)
        return *self._objective(
            questions, step if self.job.config.codec.codes(step) else 0
        ), skipped

    def learn(self, gathered: tuple[list[Example], Loss, int], step: int) -> Metrics:
        self.job.progress.doing("updating")
        examples, loss, skipped = gathered
        lr = learning_rate(self.job.config.train, step)
        update = self.job.state.policy.update(examples, loss, lr)
        return {
            **update.metrics,
            "tokens/trained": sum(len(t.response_ids) for e in examples for t in e.trajectories),
            **({"data/skipped": skipped} if skipped else {}),
            "lr": lr,
            "skipped_updates": int(not update.applied),
            **self.gauges.report(),
        }

    def evaluate(self, step: int) -> Metrics:
        if not self.val:
            return {}
        self.job.progress.doing("evaluating")
        examples, loss = self._objective(self.val)
        scores = self.job.state.policy.score([t for e in examples for t in e.trajectories])
        signals = [example.signals for example in examples]
        terms = loss(
            Scores(*map(torch.cat, zip(*scores, strict=True))),
            type(signals[0])(*map(torch.cat, zip(*signals, strict=True))),
            ExampleSegments([len(each[0]) for each in signals]),
        )
        figures = {"loss": terms.loss, **terms.metrics}
        trained_on = trained_on_metrics([question.task for question in self.val])
        return {f"val/{name}": value.item() for name, value in figures.items()} | trained_on

    def _objective(
        self, questions: Sequence[Question], coded_step: int = 0
    ) -> tuple[list[Example], Loss]:
        config = self.job.config.algorithm
        given: list[Any] = [self.responses(question.task) for question in questions]
        given[:] = stamped(given, coded_step) if coded_step else given
        if config.name == "sft":
            return offline.sft_examples([only for (only,) in given]), offline.sft_loss
        beta = config.beta if config.name == "dpo" else 1.0
        loss = partial(offline.pair_loss, beta=beta, pairs=len(given))
        return offline.pair_examples(given, self.reference), loss
