"""One RL step's updates: its groups in minibatches, for some epochs, for critic and policy."""

import logging
from collections.abc import Sequence
from functools import partial

from burnish.algorithms.advantages import ScoredEpisode, split_minibatches
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.critic import explained_variance, value_examples, value_loss
from burnish.algorithms.examples import make_examples
from burnish.algorithms.lr_schedule import learning_rate
from burnish.algorithms.objective import policy_loss
from burnish.codecs.step_hook import as_coded
from burnish.errors import BrokenPart, BurnishError, OutOfMemory, UserError
from burnish.telemetry.metrics import means, policy_metrics
from burnish.training.context import TrainingContext
from burnish.types import Example, Group, Learner, Loss, Metrics, Update

log = logging.getLogger(__name__)

_IDLE = {"loss": 0.0, "grad_norm": 0.0, "clip_fraction": 0.0}


class StepUpdater:
    def __init__(self, job: TrainingContext, algorithm: Algorithm, longest: int, step: int) -> None:
        self._job, self._algorithm, self._longest, self._step = job, algorithm, longest, step
        self._done: list[Update] = []

    def run(self, groups: Sequence[Group], assessed: Sequence[ScoredEpisode]) -> Metrics:
        minibatches = split_minibatches(assessed, len(groups), self._job.config.train.minibatches)
        metrics = self._policy(groups, minibatches)
        if critic := self._job.state.critic:
            metrics |= self._critic(critic, minibatches)
        if skipped := sum(not update.applied for update in self._done):
            log.warning(
                "Step %d: a gradient was not finite, so its update was skipped.", self._step
            )
        return metrics | {"skipped_updates": skipped}

    def _policy(self, groups: Sequence[Group], minibatches: list[list[ScoredEpisode]]) -> Metrics:
        config, state = self._job.config, self._job.state
        if self._step <= config.critic.warmup_steps:
            minibatches = []
        plans = [
            (
                make_examples(some, self._algorithm, self._longest),
                sum(x.episode.tokens for x in some),
            )
            for some in minibatches
        ]
        # Only before the first update does the learner have the weights that sampled. If that
        # update has nothing to train on, one group is scored so that the mismatch is measured.
        first = [t for examples, _ in plans[:1] for e in examples for t in e.trajectories]
        sampled = ([t for episode in g.episodes for t in episode.trajectories] for g in groups)
        witnesses = first or next(filter(None, sampled), [])
        if coded := config.codec.codes(self._step):  # a probe has measured it
            witnesses = first
        scores = None if first else state.policy.score(witnesses) if witnesses else []

        lr = learning_rate(config.train, self._step)
        loss = partial(policy_loss, algorithm=self._algorithm, kl_coef=state.kl_coef)
        fresh = not config.ratio_is_to_sampler
        updates = [
            self._update(
                state.policy, examples, partial(loss, fresh=fresh and not n, tokens=tokens), lr
            )
            for n, (examples, tokens) in enumerate(plans * config.train.epochs)
        ]
        names = {name: 0.0 for update in updates for name in update.metrics if "clip" in name}
        measured = policy_metrics(witnesses, updates[0].scores if scores is None else scores)
        return {
            **means([_IDLE | names | update.metrics for update in updates] or [_IDLE]),
            **(as_coded(measured) if coded else measured),
            "lr": lr if updates else 0.0,
        }

    def _critic(self, critic: Learner, minibatches: list[list[ScoredEpisode]]) -> Metrics:
        config = self._job.config
        lr = learning_rate(config.train.model_copy(update={"lr": config.critic.lr}), self._step)
        loss = partial(value_loss, clip=config.critic.value_clip)
        plans = list(map(value_examples, minibatches))
        updates = [self._update(critic, some, loss, lr) for some in plans * config.train.epochs]
        metrics = means([update.metrics for update in updates])
        metrics["explained_variance"] = explained_variance([e for some in plans for e in some])
        return {f"critic/{name}": value for name, value in metrics.items()}

    def _update(self, learner: Learner, examples: list[Example], loss: Loss, lr: float) -> Update:
        try:
            self._done.append(learner.update(examples, loss, lr))
        except (OutOfMemory, BrokenPart) as error:
            if self._done:  # the weights are between two steps, so the loop must not save them
                kind = UserError if isinstance(error, UserError) else BurnishError
                raise kind(str(error)) from error
            raise
        return self._done[-1]
