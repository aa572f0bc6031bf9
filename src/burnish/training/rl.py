"""A step of reinforcement learning, whatever the algorithm: sample, grade, assess, update."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from burnish.algorithms.advantages import Scorers, compute_advantages
from burnish.algorithms.algorithm import Algorithm
from burnish.algorithms.dapo import apply_overlong_penalty, is_flat
from burnish.algorithms.kl import adapt_kl_coef
from burnish.codecs.step_hook import probe, stamped_groups
from burnish.data.questions import TaskSampler
from burnish.errors import UserError
from burnish.rollout.buffer import RolloutBuffer
from burnish.rollout.collector import RolloutCollector
from burnish.telemetry.metrics import evaluation_metrics, lag_metrics, mean_reward, training_metrics
from burnish.training.context import TrainingContext
from burnish.training.updates import StepUpdater
from burnish.types import Group, Metrics, Question, Sampling, StepMetrics

log = logging.getLogger(__name__)


class RolloutBatch(NamedTuple):
    groups: list[Group]
    """To learn from."""
    refills: int
    """`State.refills`, once this step is learnt."""
    metrics: Metrics
    """Of all that was sampled."""


@dataclass
class _Noted:
    """A callback that remembers when it was last called."""

    action: Callable[[], None]
    when: float = 0.0

    def __call__(self) -> None:
        self.when = time.perf_counter()
        self.action()


@dataclass(frozen=True)
class RLTrainer:
    job: TrainingContext
    algorithm: Algorithm
    train: TaskSampler
    val: Sequence[Question]
    sampling: Sampling
    collector: RolloutCollector
    scorers: Scorers
    gauges: StepMetrics
    longest: int
    """The limit on a response's tokens, or with `env` on an episode's."""
    ahead: RolloutBuffer[RolloutBatch] | None = None
    """With a `rollout.max_lag`."""

    def gather(self, step: int) -> RolloutBatch:
        self._sample_as_of(step - 1, "sampling")
        if not self.ahead:
            return self._gather(step, None, lambda: None)
        started = time.perf_counter()
        rollout = self.ahead.take(step, self._gather)
        rollout.metrics["time/learner_idle"] = time.perf_counter() - started
        rollout.metrics.update(lag_metrics(rollout.groups, step))
        return rollout

    def _gather(
        self, step: int, before: RolloutBatch | None, make_way: Callable[[], None]
    ) -> RolloutBatch:
        """One round of tasks. With dynamic sampling, more until enough groups are not flat."""
        config, refills = self.job.config, (before or self.job.state).refills
        wanted, dynamic = config.rollout.prompts_per_step, config.algorithm.dynamic_sampling
        # The next step's tasks depend on how many rounds this one takes.
        sampled = _Noted((lambda: None) if dynamic else make_way)
        every: list[Group] = []
        skipped, grading = 0, 0.0
        for refill in range(config.algorithm.max_rounds if dynamic else 1):
            asked = self.train.ask(step + refills + refill, wanted)
            stream = (config.run.seed, step, refill, 0) if refill else (config.run.seed, step)
            every += self._roll_out(asked.questions, stream, sampled)
            grading += time.perf_counter() - sampled.when
            skipped += asked.skipped
            metric = config.algorithm.dynamic_metric
            kept = [group for group in every if not (dynamic and is_flat(group, metric))][:wanted]
            if len(kept) == wanted:
                break
        else:
            self._report_shortfall(step, len(kept), every)
        metrics = training_metrics(every, self._by_source) | {"time/grading": grading}
        metrics |= {"data/skipped": skipped} if skipped else {}
        metrics |= {"sampling/rounds": refill + 1, "sampling/kept": len(kept)} if dynamic else {}
        return RolloutBatch(kept, refills + refill, metrics)

    def learn(self, gathered: RolloutBatch, step: int) -> Metrics:
        self.job.progress.doing("updating")
        self.gauges.begin(step)
        config, state = self.algorithm.config, self.job.state
        groups, metrics = gathered.groups, gathered.metrics
        if config.overlong_buffer and groups:
            groups = [apply_overlong_penalty(group, self.longest, config) for group in groups]
            metrics["reward/overlong"] = mean_reward(groups) - mean_reward(gathered.groups)
        codec, probed = self.job.config.codec, {}
        if codec.codes(step):
            probed = probe(groups, codec.probe, state.policy, self.scorers.reference)
            groups = stamped_groups(groups, step)
        scorers = self.scorers if self._needs_old_logprobs else self.scorers._replace(learner=None)
        minibatches = self.job.config.train.minibatches
        cap_timeouts = self.job.config.grading.timeout_reward == "auto"
        assessed, estimates = compute_advantages(
            groups, self.algorithm, scorers, state.kl_coef, minibatches, cap_timeouts
        )
        optimizer = StepUpdater(self.job, self.algorithm, self.longest, step)
        metrics |= estimates | optimizer.run(groups, assessed) | probed

        if config.kl_target:
            metrics["kl_coef"] = state.kl_coef
            frozen = step <= self.job.config.critic.warmup_steps
            kl = config.kl_target if frozen else metrics.get("kl", config.kl_target)
            state.kl_coef = adapt_kl_coef(state.kl_coef, kl, len(assessed), config)
        state.refills = gathered.refills
        advantages = {(x.group, x.sample): x.advantage.mean().item() for x in assessed}
        self.job.folder.write_rollouts(step, groups, advantages)
        return metrics | self.gauges.report()

    def evaluate(self, step: int) -> Metrics:
        """Every evaluation draws the same random numbers: those of step 0, which trains nothing."""
        if not self.val:
            return {}
        self._sample_as_of(step, "evaluating")
        config = self.job.config
        groups = self.collector.collect(self.val, config.eval_sampling, stream=(config.run.seed, 0))
        self.job.folder.write_evaluation(step, groups)
        return evaluation_metrics(groups, self._by_source)

    def _sample_as_of(self, step: int, doing: str) -> None:
        self.job.progress.doing(doing)
        self.collector.sampler.load(self.job.state.policy.weights(), version=step)

    def _roll_out(
        self, questions: Sequence[Question], stream: tuple[int, ...], sampled: Callable[[], None]
    ) -> list[Group]:
        collect = self.collector.collect
        if not self.algorithm.needs_greedy:
            return collect(questions, self.sampling, stream, sampled)
        likeliest = replace(self.sampling.distribution, temperature=0)
        once = replace(self.sampling, distribution=likeliest, samples=1, trained=False)
        greedy = collect(questions, once, stream)
        pairs = zip(collect(questions, self.sampling, stream, sampled), greedy, strict=True)
        return [replace(group, greedy_reward=other.rewards[0]) for group, other in pairs]

    def _report_shortfall(self, step: int, kept: int, every: Sequence[Group]) -> None:
        metric = self.algorithm.config.dynamic_metric
        compared = "rewards" if metric == "reward" else f"`{metric}`"
        finding = (
            f"Dynamic sampling found {kept or 'no'} groups with differing {compared} in "
            f"{len(every)} tasks (`algorithm.max_rounds`). The mean reward was "
            f"{mean_reward(every):.3g}, so the tasks may be too hard or too easy."
        )
        if not kept and step == 1:
            raise UserError(
                f"{finding} Try the reward with `burnish grade`, change the tasks, or raise "
                "`rollout.samples_per_prompt`."
            )
        log.warning("Step %d: %s", step, finding)

    @property
    def _needs_old_logprobs(self) -> bool:
        """Whether the learner must score the rollouts before it updates.

        The sampler's log-probs differ from the learner's by rounding, which would be taken for a
        change of policy. A single update needs no extra pass, since its ratio is exactly 1.
        """
        config = self.job.config
        if config.ratio_is_to_sampler:
            return False
        return config.train.minibatches * config.train.epochs > 1 or self.algorithm.kl_in_reward

    @property
    def _by_source(self) -> bool:
        """Whether there are several, so that each has its own metric."""
        lists = (self.job.config.data.train, self.job.config.data.val)
        return any(isinstance(sources, tuple) and len(sources) > 1 for sources in lists)
