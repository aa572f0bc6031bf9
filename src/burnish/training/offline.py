"""The training step for SFT, DPO and reward models: one update on the next rows of the data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from burnish.algorithms import offline
from burnish.protocols import Scorer
from burnish.telemetry.metrics import trained_on_metrics
from burnish.training.context import TrainingContext
from burnish.types import Example, ExampleSegments, Loss, Metrics, Scores, Task, TokenizedTask


@dataclass(frozen=True)
class OfflineTrainer:
    """Trains on responses that come from the dataset, with no sampling."""

    context: TrainingContext
    val: Sequence[TokenizedTask]
    responses: Callable[[Task], Any]
    """Returns a task's response (SFT) or its chosen and rejected ones, each as trajectories."""
    reference: Scorer | None

    def collect_batch(self, step: int) -> tuple[list[Example], Loss, int]:
        """Return the step's examples, their loss function, and the number of rows skipped."""
        self.context.progress.set_phase("reading")
        self.context.step_metrics.begin(step)
        count = self.context.config.rollout.prompts_per_step
        tokenized_tasks, skipped = self.context.state.tasks.batch_at(step, count)
        responses = [self.responses(tokenized.task) for tokenized in tokenized_tasks]
        responses = self.context.hook.prepare_responses(responses, step)
        return *self._make_examples_and_loss(responses), skipped

    def update(self, batch: tuple[list[Example], Loss, int], step: int) -> Metrics:
        self.context.progress.set_phase("updating")
        examples, loss, skipped = batch
        lr = self.context.learning_rate(step, self.context.config.train.lr)
        update = self.context.state.policy.update(examples, loss, lr)
        metrics = {
            **update.metrics,
            **self.context.state.tasks.finish_step(step, []),
            "tokens/trained": sum(len(t.response_ids) for e in examples for t in e.trajectories),
            **({"data/skipped": skipped} if skipped else {}),
            "lr": lr,
            "skipped_updates": int(not update.applied),
        }
        return self.context.hook.finish_metrics(metrics | self.context.step_metrics.report())

    def evaluate(self, step: int) -> Metrics:
        """Compute the training loss and its metrics on the validation set."""
        if not self.val:
            return {}
        self.context.progress.set_phase("evaluating")
        examples, loss = self._make_examples_and_loss([self.responses(x.task) for x in self.val])
        scores = self.context.state.policy.score([t for e in examples for t in e.trajectories])
        signals = [example.signals for example in examples]
        terms = loss(
            Scores(*map(torch.cat, zip(*scores, strict=True))),
            type(signals[0])(*map(torch.cat, zip(*signals, strict=True))),
            ExampleSegments([len(each[0]) for each in signals]),
        )
        metrics = {"loss": terms.loss, **terms.metrics}
        trained_on = trained_on_metrics([tokenized.task for tokenized in self.val])
        return {f"val/{name}": value.item() for name, value in metrics.items()} | trained_on

    def _make_examples_and_loss(self, responses: list[Any]) -> tuple[list[Example], Loss]:
        config = self.context.config.algorithm
        if config.name == "sft":
            return offline.sft_examples([only for (only,) in responses]), offline.sft_loss
        beta = config.beta if config.name == "dpo" else 1.0
        loss = partial(offline.pair_loss, beta=beta, pairs=len(responses))
        return offline.pair_examples(responses, self.reference), loss
