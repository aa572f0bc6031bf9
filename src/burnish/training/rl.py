"""One step of reinforcement learning, for every RL algorithm.

The methods of `RLTrainer` are in the order in which a step runs: collect rollouts, compute
advantages, update the weights, and record the results. `loop.py` calls them once for each step.
"""

import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import NamedTuple

from burnish.algorithms.advantages import (
    ScoredEpisode,
    Scorers,
    apply_overlong_penalty,
    compute_advantages,
    is_flat,
    split_minibatches,
)
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.correction import mean_importance_weight
from burnish.algorithms.critic import explained_variance, value_examples, value_loss
from burnish.algorithms.losses import adapt_kl_coef
from burnish.algorithms.objective import make_examples, policy_loss, prepare_step_inputs
from burnish.errors import BrokenComponent, BurnishError, OutOfMemory, UserError
from burnish.protocols import Learner
from burnish.rollout.buffer import RolloutBuffer
from burnish.rollout.collector import GroupRequest, RolloutCollector, seed_groups
from burnish.rollout.dynamic_sampling import GroupRefill, Screening
from burnish.telemetry.metrics import (
    evaluation_metrics,
    lag_metrics,
    mean_reward,
    means,
    policy_metrics,
    training_metrics,
)
from burnish.training.context import TrainingContext
from burnish.types import Group, Metrics, Sampling, TokenizedTask, Update

log = logging.getLogger(__name__)

_NO_UPDATE_METRICS = {"loss": 0.0, "grad_norm": 0.0, "clip_fraction": 0.0}


class RolloutBatch(NamedTuple):
    """The graded rollouts of one step."""

    groups: list[Group]
    """The groups to train on."""
    refills: int
    """How many extra batches of tasks dynamic sampling has read so far, including in this step."""
    metrics: Metrics
    """Metrics of everything that was sampled, including groups that dynamic sampling dropped."""
    rewards: list[list[float | None]]
    """The rewards of every sampled group, dropped or not, in the order of the chosen tasks."""


@dataclass(frozen=True)
class RLTrainer:
    """Collects rollouts from the policy, and trains the policy on them."""

    context: TrainingContext
    algorithm: Algorithm
    val: Sequence[TokenizedTask]
    sampling: Sampling
    collector: RolloutCollector
    scorers: Scorers
    max_tokens: int
    """The maximum length of a response or, with an environment or tools, of an episode."""
    buffer: RolloutBuffer[RolloutBatch] | None = None
    """Collects rollouts ahead of training. It is set only if `rollout.max_lag` is above 0."""

    def collect_batch(self, step: int) -> RolloutBatch:
        """Send the latest weights to the sampler, and return the step's graded rollouts."""
        self.context.progress.set_phase("sampling")
        self._sync_weights(version=step - 1)
        if self.buffer:
            started = time.perf_counter()
            batch = self.buffer.take(step, self._collect_rollouts)
            batch.metrics["time/learner_idle"] = time.perf_counter() - started
            batch.metrics.update(lag_metrics(batch.groups, step))
        else:
            self.collector.sampler.pop_metrics()  # Discard the metrics of any evaluation.
            batch = self._collect_rollouts(step, None)
        batch.metrics.update(self.collector.sampler.pop_metrics())
        return batch

    def _collect_rollouts(self, step: int, previous: RolloutBatch | None) -> RolloutBatch:
        """Sample and grade a step's rollouts.

        Dynamic sampling starts a replacement as soon as a group turns out to have equal rewards.
        With a buffer, this method runs ahead of the train state, so `previous` (the previous step's
        batch) says how far dynamic sampling has advanced the data.
        """
        config, refills = self.context.config, (previous or self.context.state).refills
        wanted, dynamic = config.rollout.prompts_per_step, config.algorithm.dynamic_sampling
        task_sampler = self.context.state.tasks
        skipped: list[int] = []  # How many overlong prompts were skipped in each batch of tasks.

        def read_tasks() -> Iterator[GroupRequest]:
            for extra in range(config.algorithm.max_rounds):
                tasks, skipped_now = task_sampler.batch_at(step, wanted, refills + extra)
                skipped.append(skipped_now)
                stream = (config.run.seed, step, extra, 0) if extra else (config.run.seed, step)
                yield from seed_groups(tasks, stream)

        def is_dropped(group: Group) -> bool:
            return dynamic and is_flat(group, config.algorithm.dynamic_metric)

        tasks = read_tasks()
        with self.collector.open(
            self.sampling, priority=step, screening=self._screening
        ) as rollout:
            rollout.start(islice(tasks, wanted))
            if dynamic:
                refill = GroupRefill(wanted)
                for index, group in rollout.as_graded():
                    refill.record(index, is_dropped(group))
                    rollout.start(islice(tasks, refill.total - len(rollout.requests)))
            elif self.buffer:  # With dynamic sampling, the next step's tasks are not known yet.
                self.buffer.let_next_step_start(step)
            sampled = rollout.finish()
        pairs = zip(rollout.requests, sampled, strict=True)
        useful = [(request, group) for request, group in pairs if not is_dropped(group)]
        kept = self._add_greedy_rewards(useful[:wanted])
        if len(kept) < wanted:
            self._report_shortfall(step, len(kept), sampled)

        screening_samples = config.rollout.screening_samples
        metrics = training_metrics(sampled, self._by_source, screening_samples, config.is_graded)
        metrics["time/grading"] = rollout.timer.grading_wait_seconds
        if config.is_multi_turn:
            metrics["time/env_wait"] = rollout.timer.env_wait_seconds
        if any(skipped):
            metrics["data/skipped"] = sum(skipped)
        if dynamic:
            metrics |= {"sampling/rounds": len(skipped), "sampling/kept": len(kept)}
        return RolloutBatch(kept, refills + len(skipped) - 1, metrics, [x.rewards for x in sampled])

    def update(self, batch: RolloutBatch, step: int) -> Metrics:
        """Compute advantages, update the policy and any critic, and record the rollouts."""
        self.context.progress.set_phase("updating")
        self.context.step_metrics.begin(step)
        config, state = self.context.config, self.context.state
        groups, metrics = batch.groups, batch.metrics

        # 1. Apply the length penalty.
        if config.algorithm.overlong_buffer and groups:
            groups = [apply_overlong_penalty(g, self.max_tokens, config.algorithm) for g in groups]
            metrics["reward/overlong"] = mean_reward(groups) - mean_reward(batch.groups)
        groups = self.context.hook.prepare_groups(groups, step)

        # 2. Compute advantages.
        scorers = self.scorers if self._needs_old_logprobs else self.scorers._replace(learner=None)
        cap_timeouts = config.grading.timeout_reward == "auto"
        count = config.train.minibatches
        episodes, kl_metrics = compute_advantages(
            groups, self.algorithm, scorers, state.kl_coef, count, cap_timeouts, step
        )

        # 3. Update the weights, then the rest of the train state.
        minibatches = split_minibatches(episodes, len(groups), count)
        policy_frozen = step <= config.critic.warmup_steps
        updates: list[Update] = []
        metrics |= kl_metrics
        with _prevent_save_after(updates):
            for_policy = [] if policy_frozen else minibatches
            metrics |= self._update_policy(groups, for_policy, step, updates)
            if state.critic:
                metrics |= self._update_critic(state.critic, minibatches, step, updates)
        metrics["skipped_updates"] = sum(not update.applied for update in updates)
        if metrics["skipped_updates"]:
            log.warning("Step %d: a gradient was not finite, so its update was skipped.", step)
        if kl_target := config.algorithm.kl_target:
            metrics["kl_coef"] = state.kl_coef
            kl = kl_target if policy_frozen else metrics.get("kl", kl_target)
            state.kl_coef = adapt_kl_coef(state.kl_coef, kl, len(episodes), config.algorithm)
        state.refills = batch.refills
        metrics |= state.tasks.finish_step(step, batch.rewards)

        # 4. Record the rollouts.
        advantages = {(x.group, x.sample): x.advantage.mean().item() for x in episodes}
        self.context.folder.write_rollouts(step, groups, advantages)
        return self.context.hook.finish_metrics(metrics | self.context.step_metrics.report())

    def _update_policy(
        self,
        groups: Sequence[Group],
        minibatches: list[list[ScoredEpisode]],
        step: int,
        updates: list[Update],
    ) -> Metrics:
        """Update the policy once for each minibatch in each epoch. Appends to `updates`."""
        config, state = self.context.config, self.context.state
        episodes = [item for minibatch in minibatches for item in minibatch]
        step_inputs = prepare_step_inputs(episodes, self.algorithm, state.policy, step)
        batches = [make_examples(batch, self.algorithm, self.max_tokens) for batch in minibatches]
        # The sampler-learner mismatch can be measured only in the first update, while both have
        # the same weights. If that update has nothing to train on, one group is scored instead,
        # unless the step's hook has tagged it. That hook then measures the mismatch itself.
        first = [t for examples in batches[:1] for e in examples for t in e.trajectories]
        sampled = ([t for e in g.episodes for t in e.trajectories if not t.tag] for g in groups)
        to_compare = first or next(filter(None, sampled), [])
        scores = state.policy.score(to_compare) if to_compare and not first else []

        lr = self.context.learning_rate(step, config.train.lr)
        for _ in range(config.train.epochs):
            for minibatch, examples in zip(minibatches, batches, strict=True):
                # Outside bypass mode, the importance weights do not change between updates.
                if config.algorithm.bypass_mode or not updates:
                    weighted = minibatch if config.algorithm.bypass_mode else episodes
                    mean_correction = mean_importance_weight(
                        weighted, state.policy, config.algorithm
                    )
                loss = partial(
                    policy_loss,
                    algorithm=self.algorithm,
                    kl_coef=state.kl_coef,
                    on_policy=not updates and not config.ratio_uses_sampler_logprobs,
                    tokens=sum(x.episode.tokens for x in minibatch),
                    trained_tokens=sum(len(x.signals.weight) for x in examples),
                    step_inputs=step_inputs,
                    mean_correction=mean_correction,
                )
                updates.append(state.policy.update(examples, loss, lr))
        # An update with nothing to train on reports no clip fractions. It counts as 0 in the mean.
        clip_names = (name for update in updates for name in update.metrics if "clip" in name)
        defaults = _NO_UPDATE_METRICS | dict.fromkeys(clip_names, 0.0)
        return {
            **means([defaults | update.metrics for update in updates] or [defaults]),
            **policy_metrics(to_compare, updates[0].scores if first else scores),
            "lr": lr if updates else 0.0,
        }

    def _update_critic(
        self,
        critic: Learner,
        minibatches: list[list[ScoredEpisode]],
        step: int,
        updates: list[Update],
    ) -> Metrics:
        """Update the critic once for each minibatch in each epoch. Appends to `updates`."""
        config = self.context.config
        lr = self.context.learning_rate(step, config.critic.lr)
        loss = partial(value_loss, clip=config.critic.value_clip)
        batches = list(map(value_examples, minibatches))
        first = len(updates)
        for examples in batches * config.train.epochs:
            updates.append(critic.update(examples, loss, lr))
        metrics = means([update.metrics for update in updates[first:]])
        metrics["explained_variance"] = explained_variance([e for batch in batches for e in batch])
        if skipped := sum(not update.applied for update in updates[first:]):
            metrics["skipped_updates"] = skipped
        return {f"critic/{name}": value for name, value in metrics.items()}

    def evaluate(self, step: int) -> Metrics:
        """Sample and grade the validation tasks with the weights after `step`.

        Every evaluation uses the same random seed: that of step 0, which trains nothing.
        """
        if not self.val:
            return {}
        self.context.progress.set_phase("evaluating")
        self._sync_weights(version=step)
        config = self.context.config
        groups = self.collector.collect(self.val, config.eval_sampling, stream=(config.run.seed, 0))
        self.context.folder.write_evaluation(step, groups)
        return evaluation_metrics(groups, self._by_source)

    def _sync_weights(self, version: int) -> None:
        self.collector.sampler.load(self.context.state.policy.weights(), version=version)

    def _add_greedy_rewards(self, groups: Sequence[tuple[GroupRequest, Group]]) -> list[Group]:
        """Return the groups, each with the reward of a greedy response if it needs one (ReMax)."""
        if not (self.algorithm.needs_greedy and groups):
            return [group for _, group in groups]
        greedy = replace(self.sampling.distribution, temperature=0)
        sampling = replace(self.sampling, distribution=greedy, samples=1, for_training=False)
        with self.collector.open(sampling) as rollout:
            rollout.start(request for request, _ in groups)
            pairs = zip(groups, rollout.finish(), strict=True)
        return [replace(group, greedy_reward=result.rewards[0]) for (_, group), result in pairs]

    def _report_shortfall(self, step: int, kept: int, sampled: Sequence[Group]) -> None:
        """Warn that dynamic sampling could not fill the batch.

        If it kept no group at all in step 1, this raises `UserError` instead.
        """
        metric = self.algorithm.config.dynamic_metric
        compared = "rewards" if metric == "reward" else f"`{metric}`"
        message = (
            f"Dynamic sampling found {kept or 'no'} groups with differing {compared} in "
            f"{len(sampled)} tasks (`algorithm.max_rounds`). The mean reward was "
            f"{mean_reward(sampled):.3g}, so the tasks may be too hard or too easy."
        )
        if not kept and step == 1:
            raise UserError(
                f"{message} Try the reward with `burnish grade`, change the tasks, or raise "
                "`rollout.samples_per_prompt`."
            )
        log.warning("Step %d: %s", step, message)

    @property
    def _needs_old_logprobs(self) -> bool:
        """Whether the learner must compute its own log-probs of the rollouts before it updates.

        The sampler's log-probs differ from the learner's by rounding, which the ratio would treat
        as a change of policy. A single update needs no extra pass, because its ratio is exactly 1.
        """
        config = self.context.config
        if config.ratio_uses_sampler_logprobs:
            return False
        return config.train.minibatches * config.train.epochs > 1 or config.algorithm.kl_in_reward

    @property
    def _screening(self) -> Screening | None:
        """The rule for adaptive group sizes, or None unless `rollout.screening_samples` is set."""
        config = self.context.config
        if not (samples := config.rollout.screening_samples):
            return None
        return Screening(samples, partial(is_flat, metric=config.algorithm.dynamic_metric))

    @property
    def _by_source(self) -> bool:
        """Whether there are several data sources, so that each gets its own reward metric."""
        lists = (self.context.config.data.train, self.context.config.data.val)
        return any(isinstance(sources, tuple) and len(sources) > 1 for sources in lists)


@contextmanager
def _prevent_save_after(updates: Sequence[Update]) -> Iterator[None]:
    """Prevent the loop from saving a checkpoint if the block fails after an optimizer update.

    The block appends to `updates`. After the first update, the weights are between two steps, so a
    checkpoint would belong to neither. The loop saves on `OutOfMemory` and `BrokenComponent`, so
    these errors are raised again as other types.
    """
    try:
        yield
    except (OutOfMemory, BrokenComponent) as error:
        if updates:
            error_type = UserError if isinstance(error, UserError) else BurnishError
            raise error_type(str(error)) from error
        raise
