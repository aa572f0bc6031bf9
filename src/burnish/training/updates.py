"""The optimizer updates of one RL step: epochs over minibatches, for the policy and the critic."""

import logging
from collections.abc import Sequence
from functools import partial

from burnish.algorithms.advantages import ScoredEpisode, split_minibatches
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.critic import explained_variance, value_examples, value_loss
from burnish.algorithms.examples import make_examples
from burnish.algorithms.lr_schedule import learning_rate
from burnish.algorithms.objective import policy_loss
from burnish.codecs.step_hook import rename_coded_metrics
from burnish.errors import BrokenComponent, BurnishError, OutOfMemory, UserError
from burnish.telemetry.metrics import means, policy_metrics
from burnish.training.context import TrainingContext
from burnish.types import Example, Group, Learner, Loss, Metrics, Update

log = logging.getLogger(__name__)

_NO_UPDATE_METRICS = {"loss": 0.0, "grad_norm": 0.0, "clip_fraction": 0.0}


class StepUpdater:
    """Runs all the optimizer updates of one RL step. Create one for each step."""

    def __init__(
        self, context: TrainingContext, algorithm: Algorithm, max_tokens: int, step: int
    ) -> None:
        self._context, self._algorithm = context, algorithm
        self._max_tokens, self._step = max_tokens, step
        self._updates: list[Update] = []

    def run(self, groups: Sequence[Group], episodes: Sequence[ScoredEpisode]) -> Metrics:
        """Update the policy, then the critic if there is one. Returns their metrics."""
        count = self._context.config.train.minibatches
        minibatches = split_minibatches(episodes, len(groups), count)
        metrics = self._update_policy(groups, minibatches)
        if critic := self._context.state.critic:
            metrics |= self._update_critic(critic, minibatches)
        if skipped := sum(not update.applied for update in self._updates):
            log.warning(
                "Step %d: a gradient was not finite, so its update was skipped.", self._step
            )
        return metrics | {"skipped_updates": skipped}

    def _update_policy(
        self, groups: Sequence[Group], minibatches: list[list[ScoredEpisode]]
    ) -> Metrics:
        config, state = self._context.config, self._context.state
        if self._step <= config.critic.warmup_steps:
            minibatches = []
        batches = [
            (
                make_examples(minibatch, self._algorithm, self._max_tokens),
                sum(x.episode.tokens for x in minibatch),
            )
            for minibatch in minibatches
        ]
        # The sampler-learner mismatch can be measured only in the first update, while both have
        # the same weights. If that update has nothing to train on, one group is scored instead.
        first = [t for examples, _ in batches[:1] for e in examples for t in e.trajectories]
        sampled = ([t for episode in g.episodes for t in episode.trajectories] for g in groups)
        to_compare = first or next(filter(None, sampled), [])
        if coded := config.codec.codes(self._step):  # The codec's probe has measured it.
            to_compare = first
        scores = None if first else state.policy.score(to_compare) if to_compare else []

        lr = learning_rate(config.train, self._step)
        loss = partial(policy_loss, algorithm=self._algorithm, kl_coef=state.kl_coef)
        fresh = not config.ratio_uses_sampler_logprobs
        updates = [
            self._update(
                state.policy, examples, partial(loss, fresh=fresh and not n, tokens=tokens), lr
            )
            for n, (examples, tokens) in enumerate(batches * config.train.epochs)
        ]
        # An update with nothing to train on reports no clip fractions. It counts as 0 in the mean.
        clip_names = (name for update in updates for name in update.metrics if "clip" in name)
        defaults = _NO_UPDATE_METRICS | dict.fromkeys(clip_names, 0.0)
        measured = policy_metrics(to_compare, updates[0].scores if scores is None else scores)
        return {
            **means([defaults | update.metrics for update in updates] or [defaults]),
            **(rename_coded_metrics(measured) if coded else measured),
            "lr": lr if updates else 0.0,
        }

    def _update_critic(self, critic: Learner, minibatches: list[list[ScoredEpisode]]) -> Metrics:
        config = self._context.config
        lr = learning_rate(config.train.model_copy(update={"lr": config.critic.lr}), self._step)
        loss = partial(value_loss, clip=config.critic.value_clip)
        batches = list(map(value_examples, minibatches))
        updates = [self._update(critic, batch, loss, lr) for batch in batches * config.train.epochs]
        metrics = means([update.metrics for update in updates])
        metrics["explained_variance"] = explained_variance([e for batch in batches for e in batch])
        return {f"critic/{name}": value for name, value in metrics.items()}

    def _update(self, learner: Learner, examples: list[Example], loss: Loss, lr: float) -> Update:
        try:
            self._updates.append(learner.update(examples, loss, lr))
        except (OutOfMemory, BrokenComponent) as error:
            if self._updates:
                # The weights are between two steps. Raise a type that the loop does not save on.
                error_type = UserError if isinstance(error, UserError) else BurnishError
                raise error_type(str(error)) from error
            raise
        return self._updates[-1]
