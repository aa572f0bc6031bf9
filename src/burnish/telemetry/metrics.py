"""Computes metrics from rollouts. `docs/reference/metrics.md` says what each metric means."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean, stdev

import torch

from burnish.types import Group, Metrics, Scores, Task, Trajectory

_UNGRADED_METRICS = {"reward/failed": 0, "reward/timed_out": 0}


def training_metrics(
    sampled: Sequence[Group], by_source: bool, screening_samples: int | None, is_graded: bool
) -> Metrics:
    """Summarize a step's rollouts. With `by_source`, add each data source's mean reward.

    With screening, a group's size depends on its rewards, so a mean over all episodes would be
    biased. The means then cover only each group's first `screening_samples` episodes, but
    `tokens/generated` counts all episodes. If `is_graded` is False, episodes without a reward are
    not counted as failures.
    """
    episodes = [episode for group in sampled for episode in group.episodes]
    groups = [replace(group, episodes=group.episodes[:screening_samples]) for group in sampled]
    has_groups = len(groups[0].episodes) > 1
    return {
        "reward/mean": mean_reward(groups),
        **(_reward_metrics(groups, "reward", by_source) if is_graded else _UNGRADED_METRICS),
        **({"reward/flat_groups": fmean(group.flat for group in groups)} if has_groups else {}),
        **_response_metrics(groups, prefix="response"),
        "tokens/generated": sum(episode.tokens for episode in episodes),
        **({"sampling/group_size": len(episodes) / len(groups)} if screening_samples else {}),
    }


def evaluation_metrics(groups: Sequence[Group], by_source: bool) -> Metrics:
    """Summarize an evaluation's rollouts as `val/` metrics."""
    rewards = {"val/reward": mean_reward(groups)} | _reward_metrics(groups, "val", by_source)
    tasks = [fmean(group.graded_rewards) for group in groups if group.graded_rewards]
    stderr = {"val/stderr": stdev(tasks) / len(tasks) ** 0.5} if len(tasks) > 1 else {}
    trained_on = trained_on_metrics([group.task for group in groups])
    return rewards | stderr | _response_metrics(groups, prefix="val") | trained_on


def trained_on_metrics(tasks: Sequence[Task]) -> Metrics:
    """Return the share of the evaluation's tasks that are also trained on, if there are any."""
    share = fmean(task.trained_on for task in tasks)
    return {"val/trained_on": share} if share else {}


def policy_metrics(trajectories: Sequence[Trajectory], scores: Sequence[Scores]) -> Metrics:
    """Compute the entropy, and the mismatch between the sampler's and the learner's log-probs.

    `scores` are the learner's, computed with the same weights that sampled the `trajectories`.
    """
    if not trajectories:
        return {}
    sampled = torch.tensor([logprob for t in trajectories for logprob in t.logprobs])
    gap = (torch.cat([score.logprob for score in scores]) - sampled).double()
    weights = gap.exp()
    return {
        "entropy": torch.cat([score.entropy for score in scores]).mean().item(),
        "mismatch/prob_error": gap.abs().exp().mean().item(),
        "mismatch/kl": (gap.expm1() - gap).mean().item(),
        "mismatch/ess": (weights.mean().square() / weights.square().mean()).item(),
    }


def lag_metrics(groups: Sequence[Group], step: int) -> Metrics:
    """Measure staleness: how many steps behind the learner each token's sampling weights were."""
    trajectories = (t for group in groups for e in group.episodes for t in e.trajectories)
    lags = [step - 1 - version for t in trajectories for version in t.versions]
    return {"lag/mean": fmean(lags), "lag/max": max(lags)} if lags else {}


def mean_reward(groups: Sequence[Group]) -> float:
    """Return the mean reward of the graded episodes, or NaN if there are none."""
    return fmean([reward for group in groups for reward in group.graded_rewards] or [math.nan])


def means(records: Sequence[Metrics]) -> Metrics:
    """Average each metric over the records that have it."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: sum(found) / len(found) for name, found in values.items()}


def sums(records: Sequence[Metrics]) -> Metrics:
    """Sum each metric over the records."""
    names = dict.fromkeys(name for record in records for name in record)
    return {name: sum(record.get(name, 0.0) for record in records) for name in names}


def _reward_metrics(groups: Sequence[Group], prefix: str, by_source: bool) -> Metrics:
    """Compute the grading metrics: failures, timeouts, missing answers and the rewards' metrics.

    Names that the user chose go under `source/` and `extra/`, so they cannot clash with ours.
    """
    episodes = [episode for group in groups for episode in group.episodes]
    grades = [episode.grade for episode in episodes]
    unanswered = fmean(e.grade.extracted == "" and e.finish == "stop" for e in episodes)
    extracts_answers = any(grade.extracted is not None for grade in grades)
    graded = [(g.task.source, reward) for g in groups for reward in g.graded_rewards]
    extras = means([dict(grade.metrics) for grade in grades])
    sources = means([{source: reward} for source, reward in graded if by_source])
    return {
        f"{prefix}/failed": len(grades) - len(graded),
        f"{prefix}/timed_out": sum(grade.timed_out for grade in grades),
        **({f"{prefix}/no_answer": unanswered} if extracts_answers else {}),
        **{f"{prefix}/source/{name}": value for name, value in sources.items()},
        **{f"{prefix}/extra/{name}": value for name, value in extras.items()},
    }


def _response_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    records = [
        {"length": episode.tokens, "truncated": episode.finish == "length", **episode.counts}
        for group in groups
        for episode in group.episodes
    ]
    return {f"{prefix}/{name}": value for name, value in means(records).items()}
