"""Advantage estimation: the built-in formulas, and `compute_advantages`, which applies them.

`algorithm.estimator=NAME` selects the function `NAME_advantages`. It maps one group's rewards to
each episode's advantage, as a number or as one value for each sampled token. Like a user's
estimator, it receives the arguments that it names; `docs/reference/algorithms.md` lists them.
DAPO's group filter and length penalty, which act on the rewards first, are at the end.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from burnish.algorithms.algorithm import Algorithm, task_arguments
from burnish.algorithms.losses import estimate_kl
from burnish.config.algorithm import AlgorithmConfig
from burnish.errors import BrokenComponent, UserError
from burnish.images import plain_ids
from burnish.protocols import Scorer
from burnish.types import Episode, Grade, Group, Metrics


def group_advantages(rewards: Tensor, task_rewards: Tensor, config: AlgorithmConfig) -> Tensor:
    """GRPO's advantage: (r - mean) / (sample std + 1e-6), and exactly 0 if all rewards are equal.

    With `leave_one_out` (RLOO), the mean is that of the other responses. The std is always that of
    the whole group, because the std of the others may be 0, which would give the one response that
    differs a huge advantage.

    `rewards` is `task_rewards` minus any KL penalty. The penalty is centered but not divided by the
    std, which is almost 0 when all task rewards are equal.
    """

    def center(values: Tensor) -> Tensor:
        if values.min() == values.max():
            return torch.zeros_like(values)
        return (values - values.mean()) * (len(values) / (len(values) - config.leave_one_out))

    std = task_rewards.std() + 1e-6 if config.scale and len(rewards) > 1 else 1
    return center(task_rewards) / std + center(rewards - task_rewards)


def gdpo_advantages(
    logprobs: list[Tensor],
    reward_scores: dict[str, Tensor],
    reward_weights: dict[str, float],
    config: AlgorithmConfig,
) -> Tensor:
    """GDPO's advantage: the weighted sum of each reward's own group advantage.

    A score that an episode lacks (NaN) is left out of that reward's mean and std, and adds 0.
    """
    total = torch.zeros(len(logprobs), dtype=torch.float64)
    for name, scores in reward_scores.items():
        if (known := ~scores.isnan()).any():
            present = scores[known]
            total[known] += reward_weights[name] * group_advantages(present, present, config)
    return total


def returns_advantages(token_rewards: list[Tensor], config: AlgorithmConfig) -> list[Tensor]:
    """REINFORCE++'s advantage: the discounted reward-to-go. Whitening then supplies a baseline."""
    return [discounted_sum(rewards, config.gamma) for rewards in token_rewards]


def greedy_advantages(
    token_rewards: list[Tensor], greedy_reward: float, config: AlgorithmConfig
) -> list[Tensor]:
    """ReMax's advantage: the reward-to-go minus the reward of the greedy response to the prompt."""
    return [discounted_sum(rewards, config.gamma) - greedy_reward for rewards in token_rewards]


def gae_advantages(
    token_rewards: list[Tensor], values: list[Tensor], config: AlgorithmConfig
) -> list[Tensor]:
    """Generalized advantage estimation, for PPO.

        A_t = sum over k of (gamma lambda)^k d_(t+k), where d_t = r_t + gamma V_(t+1) - V_t

    The value after an episode's last token is 0, even if the episode was truncated.
    """
    next_values = (torch.nn.functional.pad(value[1:], (0, 1)) for value in values)
    return [
        discounted_sum(rewards + config.gamma * next_value - value, config.gamma * config.lam)
        for rewards, value, next_value in zip(token_rewards, values, next_values, strict=True)
    ]


def teacher_advantages(
    logprobs: list[Tensor], teacher_logprobs: list[Tensor], config: AlgorithmConfig
) -> list[Tensor]:
    """On-policy distillation's advantage: the teacher's log-prob minus the student's."""
    limit = config.teacher_clamp or math.inf
    return [(q - p).clamp(-limit, limit) for p, q in zip(logprobs, teacher_logprobs, strict=True)]


def discounted_sum(values: Tensor, factor: float) -> Tensor:
    """Return the discounted suffix sums: y_t = values_t + factor * y_(t+1)."""
    sums = accumulate(reversed(values.tolist()), lambda later, value: value + factor * later)
    return values.new_tensor([*sums][::-1])


def whiten(advantages: list[Tensor], over: str) -> list[Tensor]:
    """Normalize advantages to a mean of 0 and a sample std of 1, over "tokens" or "responses"."""
    values = torch.cat(advantages if over == "tokens" else [x.mean()[None] for x in advantages])
    if values.min() == values.max():
        return [torch.zeros_like(advantage) for advantage in advantages]
    mean, std = values.mean(), (values.var() + 1e-8).sqrt()
    # A mean this small is a rounding error. Subtracting it would make zero advantages nonzero, so
    # groups with equal rewards would need a backward pass.
    if mean.abs() < 1e-12 * std:
        mean = torch.zeros_like(mean)
    return [(advantage - mean) / std for advantage in advantages]


class Scorers(NamedTuple):
    """The models that score a step's rollouts. Each is None unless the algorithm needs it."""

    reference: Scorer | None = None
    critic: Scorer | None = None
    teacher: Scorer | None = None
    learner: Scorer | None = None
    """The policy, which computes the old log-probs before the step's first update."""


@dataclass
class ScoredEpisode:
    """An episode with its advantages and log-probs. Each tensor is [sampled tokens].

    The tensors have no entries for observation tokens, such as tool results.
    """

    group: int
    sample: int
    episode: Episode
    sampler_logprob: Tensor
    old_logprob: Tensor
    advantage: Tensor
    """Each token's advantage, in float64. The other tensors are float32."""
    reference_logprob: Tensor | None = None
    old_entropy: Tensor | None = None
    """The policy's entropy before the step's first update, if the loss needs it."""
    teacher_logprob: Tensor | None = None
    value: Tensor | None = None
    target: Tensor | None = None
    """The critic's regression target: its value plus the advantage before whitening."""


def compute_advantages(
    groups: Sequence[Group],
    algorithm: Algorithm,
    scorers: Scorers,
    kl_coef: float,
    minibatches: int = 1,
    cap_timeouts: bool = False,
    step: int = 1,
) -> tuple[list[ScoredEpisode], Metrics]:
    """Compute each token's advantage, and the other per-token inputs of the loss.

    An episode with no reward is left out entirely. An episode that `mask_truncated` removes still
    counts in its group's baseline. With `cap_timeouts`, no token of an episode that timed out has a
    positive advantage.
    """
    config, items = algorithm.config, list(_usable_episodes(groups, algorithm))
    entropy_field = "old_entropy" if algorithm.needs_old_entropy else None

    def score_old_policy(subset: Sequence[ScoredEpisode]) -> None:
        # Rounding depends on how sequences are packed, so pack them as the updates will.
        for minibatch in split_minibatches(subset, len(groups), minibatches):
            score_episodes(minibatch, scorers.learner, "old_logprob", entropy_field)

    score_episodes(items, scorers.teacher, "teacher_logprob")
    score_episodes(items, scorers.critic, "value")
    if config.kl_in_reward:
        score_episodes(items, scorers.reference, "reference_logprob")
        score_old_policy(items)
    for number, members in groupby(items, lambda item: item.group):
        _estimate_group(list(members), groups[number], algorithm, kl_coef, step, cap_timeouts)
    metrics = _kl_metrics(items, algorithm)
    _check_reward_weights(items, config)

    items = [x for x in items if not (config.mask_truncated and x.episode.finish == "length")]
    if config.whiten and items:
        whitened = whiten([item.advantage for item in items], config.whiten_over)
        for item, advantage in zip(items, whitened, strict=True):
            item.advantage = advantage
    if config.rescale_by != "none":
        factor = _gpg_factor(items, groups, config)
        for item in items:
            item.advantage = factor * item.advantage
    if cap_timeouts and algorithm.needs_rewards:
        # A timed-out episode already has its group's lowest reward, but a critic, a KL term or a
        # length penalty could still give it a positive advantage.
        for item in items:
            if item.episode.grade.timed_out:
                item.advantage = item.advantage.clamp_max(0)
    trained = [item for item in items if is_trained(item, algorithm)]
    if not config.kl_in_reward:
        if config.kl_in_loss or algorithm.needs_reference:
            score_episodes(trained, scorers.reference, "reference_logprob")
        score_old_policy(trained)
    return items, metrics


def _gpg_factor(
    items: Sequence[ScoredEpisode], groups: Sequence[Group], config: AlgorithmConfig
) -> float:
    """Return GPG's advantage scale: the number of episodes over the number of useful episodes.

    With `rescale_by=mixed_groups`, an episode is useful if its group's rewards differ. Otherwise,
    it is useful if its reward is not 0.
    """
    if config.rescale_by == "mixed_groups":
        useful = sum(not groups[item.group].flat for item in items)
    else:
        useful = sum(bool(item.episode.grade.reward) for item in items)
    return len(items) / useful if useful else 1.0


def _check_reward_weights(items: Sequence[ScoredEpisode], config: AlgorithmConfig) -> None:
    """Raise `UserError` if `algorithm.reward_weights` names a score that no episode has."""
    grades = [item.episode.grade for item in items if not item.episode.grade.timed_out]
    if config.reward_weights and grades:
        names = {name for grade in grades for name in (*grade.scores, *grade.metrics)}
        if missing := config.reward_weights.keys() - names:
            raise UserError(
                f"`algorithm.reward_weights` names `{min(missing)}`, but this step has only these "
                f"rewards and metrics: {', '.join(sorted(names))}."
            )


def split_minibatches(
    items: Sequence[ScoredEpisode], groups: int, count: int
) -> list[list[ScoredEpisode]]:
    """Divide a step's episodes into at most `count` minibatches of whole, consecutive groups."""
    edges = pairwise(groups * n // count for n in range(count + 1))
    return [[x for x in items if start <= x.group < stop] for start, stop in edges if start < stop]


def is_trained(item: ScoredEpisode, algorithm: Algorithm) -> bool:
    """Return whether the episode can have a gradient, and so must run through the learner."""
    is_custom = not algorithm.loss.is_builtin
    return algorithm.config.has_regularizer or is_custom or bool(item.advantage.any())


def _usable_episodes(groups: Sequence[Group], algorithm: Algorithm) -> Iterator[ScoredEpisode]:
    """Yield the episodes that have the rewards that the estimator needs, with zero advantages."""
    for number, group in enumerate(groups):
        if algorithm.needs_greedy and group.greedy_reward is None:
            continue
        for sample, episode in enumerate(group.episodes):
            graded = episode.grade.reward is not None or not algorithm.needs_rewards
            if graded and episode.finish != "error":
                sampled = torch.tensor([x for t in episode.trajectories for x in t.logprobs])
                yield ScoredEpisode(number, sample, episode, sampled, sampled, sampled.double() * 0)


def score_episodes(
    items: Sequence[ScoredEpisode],
    scorer: Scorer | None,
    logprob_field: str | None,
    entropy_field: str | None = None,
) -> None:
    """Run `scorer` on the episodes, and store its per-token outputs in the named attributes."""
    if scorer and items:
        scores = iter(scorer.score([t for item in items for t in item.episode.trajectories]))
        for item in items:
            outputs = [next(scores) for _ in item.episode.trajectories]
            if logprob_field:
                setattr(item, logprob_field, torch.cat([x.logprob for x in outputs]))
            if entropy_field:
                setattr(item, entropy_field, torch.cat([x.entropy for x in outputs]))


def _estimate_group(
    members: list[ScoredEpisode],
    group: Group,
    algorithm: Algorithm,
    kl_coef: float,
    step: int,
    cap_timeouts: bool,
) -> None:
    """Call the estimator on one group, and store each episode's advantage and value target."""
    task_rewards = [item.episode.grade.reward or 0 for item in members]
    totals, token_rewards = [], []
    for item, task_reward in zip(members, task_rewards, strict=True):
        rewards = torch.zeros_like(item.advantage)
        if item.reference_logprob is not None:
            rewards -= kl_coef * _kl(item, item.reference_logprob, algorithm)
        rewards[-1] += task_reward
        # Sum before moving the dense rewards, which could round equal totals differently.
        totals.append(rewards.sum())
        _move_dense_rewards(rewards, item.episode, algorithm)
        token_rewards.append(rewards)

    def column(field: str) -> list[Tensor]:
        found = (getattr(item, field) for item in members)
        return [values.double() for values in found if values is not None]

    episodes, is_builtin = [item.episode for item in members], algorithm.estimator.is_builtin
    result = algorithm.estimator(
        {
            **({} if is_builtin else task_arguments(group.task) | _episode_arguments(episodes)),
            **_reward_arguments(
                [episode.grade for episode in episodes], algorithm.config, cap_timeouts
            ),
            "step": step,
            "rewards": torch.stack(totals),
            "task_rewards": torch.tensor(task_rewards, dtype=torch.float64),
            "token_rewards": token_rewards,
            "logprobs": column("sampler_logprob"),
            "values": column("value"),
            "teacher_logprobs": column("teacher_logprob"),
            "greedy_reward": group.greedy_reward,
        }
    )
    advantages = _validate_advantages(result, members, algorithm)
    for item, advantage in zip(members, advantages, strict=True):
        item.advantage = advantage
        if item.value is not None:
            item.target = (item.value + advantage).float()


def _move_dense_rewards(rewards: Tensor, episode: Episode, algorithm: Algorithm) -> None:
    """Move an episode's per-token and per-turn rewards from its last token to their own tokens.

    The rest of its reward stays on the last token, including any penalty for length or a timeout.
    """
    dense = rewards.new_tensor(episode.grade.token_rewards or [0.0] * len(rewards))
    if episode.step_rewards and algorithm.config.places_step_rewards:
        turn_ends = [end - 1 for end in accumulate(episode.turn_lengths)]
        dense[turn_ends] += rewards.new_tensor(episode.step_rewards)
    rewards[:-1] += dense[:-1]
    rewards[-1] -= dense[:-1].sum()


def _reward_arguments(
    grades: Sequence[Grade], config: AlgorithmConfig, cap_timeouts: bool
) -> dict[str, Any]:
    """Build the estimator's `reward_scores` and `reward_weights`, both keyed by reward name.

    A timeout must not score better than a wrong answer. So a timed-out episode's missing score
    becomes the worst score among the episodes that finished in time, or 0 if that is worse. With
    `cap_timeouts`, its existing scores are also capped at the worst score of those episodes.
    """
    own = {name: grade.weights.get(name, 1.0) for grade in grades for name in grade.scores}
    weights = config.reward_weights or own

    def scores(name: str) -> Tensor:
        found = [grade.scores.get(name, grade.metrics.get(name)) for grade in grades]
        in_time = [
            x for x, g in zip(found, grades, strict=True) if x is not None and not g.timed_out
        ]
        worst = max if weights[name] < 0 else min
        for n, grade in enumerate(grades):
            if grade.timed_out and in_time and (cap_timeouts or found[n] is None):
                found[n] = worst(found[n] or 0, *in_time)
        return torch.tensor([math.nan if x is None else x for x in found], dtype=torch.float64)

    return {"reward_scores": {name: scores(name) for name in weights}, "reward_weights": weights}


def _episode_arguments(episodes: Sequence[Episode]) -> dict[str, Any]:
    """Build the estimator's arguments that describe the episodes' tokens."""

    def sampled_ids(episode: Episode) -> Tensor:
        return torch.tensor([t.response_ids[n] for t in episode.trajectories for n in t.sampled])

    return {
        "prompt_ids": [torch.tensor(plain_ids(x.trajectories[0].prompt_ids)) for x in episodes],
        "response_ids": list(map(sampled_ids, episodes)),
        "turn_lengths": [list(episode.turn_lengths) for episode in episodes],
    }


def _validate_advantages(
    result: Any, members: list[ScoredEpisode], algorithm: Algorithm
) -> list[Tensor]:
    """Check an estimator's result, and expand it to one advantage for each token."""
    try:
        advantages = [
            torch.as_tensor(advantage, dtype=torch.float64).detach().expand_as(item.advantage)
            for advantage, item in zip(result, members, strict=True)
        ]
    except (TypeError, ValueError, RuntimeError):
        raise BrokenComponent(
            f"{algorithm.estimator.where} should return one advantage for each of the group's "
            f"{len(members)} responses: a number, or a tensor with a value for each token."
        ) from None
    if not algorithm.estimator.is_builtin and not torch.cat(advantages).isfinite().all():
        raise BrokenComponent(
            f"{algorithm.estimator.where} returned an advantage that is not finite, for the "
            f"rewards {[item.episode.grade.reward for item in members]}."
        )
    return advantages


def _kl(item: ScoredEpisode, reference: Tensor, algorithm: Algorithm) -> Tensor:
    return estimate_kl(item.old_logprob, reference, algorithm.config).double()


def _kl_metrics(items: Sequence[ScoredEpisode], algorithm: Algorithm) -> Metrics:
    kl = [_kl(x, q, algorithm) for x in items if (q := x.reference_logprob) is not None]
    teacher_kl = [x.sampler_logprob - q for x in items if (q := x.teacher_logprob) is not None]
    per_token = {"kl": kl, "teacher_kl": teacher_kl}
    return {name: torch.cat(found).mean().item() for name, found in per_token.items() if found}


def is_flat(group: Group, metric: str) -> bool:
    """Return whether all graded episodes have the same `metric`.

    Dynamic sampling drops such a group. As in verl, if the reward function returns only a number,
    that reward is used in place of the metric.
    """
    if metric == "reward":
        return group.flat
    grades = [episode.grade for episode in group.episodes if episode.grade.reward is not None]
    names = {name for grade in grades for name in grade.metrics}
    if names and metric not in names:
        raise UserError(
            f"`algorithm.dynamic_metric` is {metric}, but on {group.task.origin} the reward "
            f"returned only these metrics: {', '.join(sorted(names))}."
        )
    return len({grade.metrics.get(metric, grade.reward) for grade in grades}) < 2


def overlong_penalty(length: int, max_tokens: int, config: AlgorithmConfig) -> float:
    """Return DAPO's soft overlong penalty: min(0, -f (L - (Lmax - B)) / B).

    L is `length`, Lmax is `max_tokens`, B is `overlong_buffer` and f is `overlong_penalty`.
    """
    if config.overlong_buffer is None:
        return 0.0
    buffer = max(1, max_tokens // 5) if config.overlong_buffer == "auto" else config.overlong_buffer
    return min(0.0, -config.overlong_penalty * (length - (max_tokens - buffer)) / buffer)


def apply_overlong_penalty(group: Group, max_tokens: int, config: AlgorithmConfig) -> Group:
    """Return the group with each episode's length penalty added to its reward."""

    def penalize(episode: Episode) -> Episode:
        if episode.grade.reward is None:
            return episode
        length = episode.tokens
        if episode.counts and episode.trajectories:
            # A multi-turn episode's limit applies to its whole context, in each of its branches.
            length = max(len(t.prompt_ids) + len(t.response_ids) for t in episode.trajectories)
        reward = episode.grade.reward + overlong_penalty(length, max_tokens, config)
        return replace(episode, grade=replace(episode.grade, reward=reward))

    return replace(group, episodes=list(map(penalize, group.episodes)))
