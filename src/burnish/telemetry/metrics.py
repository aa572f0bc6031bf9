"""Summaries of rollouts. `docs/runs.md` says what each metric means."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

import torch

from burnish.types import Group, Metrics, Scores, Trajectory


def training_metrics(groups: Sequence[Group]) -> Metrics:
    flat = [len(set(group.rewards) - {None}) < 2 for group in groups]
    return {
        **_reward_metrics(groups, mean="reward/mean", prefix="reward"),
        "reward/flat_groups": fmean(flat),
        **_response_metrics(groups, prefix="response"),
        "tokens/generated": sum(len(t.response_ids) for g in groups for t in g.trajectories),
    }


def evaluation_metrics(groups: Sequence[Group]) -> Metrics:
    rewards = _reward_metrics(groups, mean="val/reward", prefix="val")
    return rewards | _response_metrics(groups, prefix="val")


def policy_metrics(trajectories: Sequence[Trajectory], scores: Sequence[Scores]) -> Metrics:
    """From the learner's `scores`, taken with the weights that sampled the `trajectories`."""
    sampled = torch.tensor([logprob for t in trajectories for logprob in t.logprobs])
    gap = (torch.cat([score.logprob for score in scores]) - sampled).double().abs()
    return {
        "entropy": torch.cat([score.entropy for score in scores]).mean().item(),
        "mismatch/prob_error": gap.exp().mean().item(),
    }


def means(records: Sequence[Metrics]) -> Metrics:
    """Each name's mean over the records that have it."""
    values = defaultdict(list)
    for record in records:
        for name, value in record.items():
            values[name].append(value)
    return {name: sum(found) / len(found) for name, found in values.items()}


def _reward_metrics(groups: Sequence[Group], mean: str, prefix: str) -> Metrics:
    """The user's own metrics have a level to themselves, so they cannot hide one of ours."""
    grades = [grade for group in groups for grade in group.grades]
    judged = [grade.reward for grade in grades if grade.reward is not None]
    extras = means([dict(grade.metrics) for grade in grades])
    return {
        mean: fmean(judged) if judged else float("nan"),
        f"{prefix}/failed": len(grades) - len(judged),
        **{f"{prefix}/extra/{name}": value for name, value in extras.items()},
    }


def _response_metrics(groups: Sequence[Group], prefix: str) -> Metrics:
    trajectories = [trajectory for group in groups for trajectory in group.trajectories]
    return {
        f"{prefix}/length": fmean(len(trajectory.response_ids) for trajectory in trajectories),
        f"{prefix}/truncated": fmean(trajectory.finish == "length" for trajectory in trajectories),
    }
