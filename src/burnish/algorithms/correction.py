"""Rollout correction: importance weights and rejection sampling for sampler-learner mismatch.

Throughout, `log_ratio` is log(learner probability / sampler probability) for each token.
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from burnish.algorithms.advantages import ScoredEpisode
from burnish.algorithms.losses import clamped_exp, k2, k3
from burnish.config.algorithm import AlgorithmConfig
from burnish.protocols import Scorer
from burnish.types import ExampleSegments

_MIN_MEAN_WEIGHT = 1e-8
"""The smallest mean importance weight that is used for normalizing. Below it, the weights are all
about 0, and are left as they are."""


def importance_weights(
    log_ratio: Tensor, episodes: ExampleSegments, config: AlgorithmConfig
) -> tuple[Tensor, Tensor]:
    """Return each token's importance sampling weight, and a mask of where the cap applied."""
    per_sequence = config.correction == "sequence"
    weight = clamped_exp(
        episodes.spread(episodes.sum_per_example(log_ratio)) if per_sequence else log_ratio
    )
    cap = config.correction_cap
    if config.correction_mode == "truncate":
        return weight.clamp_max(cap), weight > cap
    outside = (weight > cap) | (weight < 1 / cap)
    return weight.masked_fill(outside, 0), outside


def mean_importance_weight(
    episodes: Sequence[ScoredEpisode], policy: Scorer, config: AlgorithmConfig
) -> float:
    """Return the mean importance weight, for normalizing. It is 1 without `correction_normalize`.

    The mean is over tokens, or over episodes for a sequence-level correction, and uses the policy's
    current parameters. It takes a forward pass of its own, because no micro-batch or rank sees all
    the episodes.
    """
    if not (config.correction_normalize and episodes):
        return 1.0
    scores = policy.score([t for item in episodes for t in item.episode.trajectories])
    sampled = [item.sampler_logprob for item in episodes]
    log_ratio = torch.cat([x.logprob for x in scores]) - torch.cat(sampled)
    segments = ExampleSegments(list(map(len, sampled)))
    weights, _ = importance_weights(log_ratio, segments, config)
    if config.correction == "sequence":
        weights = torch.stack([part[0] for part in weights.split(segments.lengths)])
    mean = weights.mean().item()
    return mean if mean > _MIN_MEAN_WEIGHT else 1.0


def find_rejected(log_ratio: Tensor, episodes: ExampleSegments, config: AlgorithmConfig) -> Tensor:
    """Return a mask of the tokens that fail any criterion of `algorithm.rejection`."""
    zero = torch.zeros_like(log_ratio)
    estimates = {"k1": log_ratio, "k2": k2(zero, log_ratio), "k3": k3(zero, log_ratio)}
    rejected = zero.bool()
    for criterion, limit in config.rejection.items():
        scope, _, estimator = criterion.rpartition("_")
        value = estimates[estimator]
        if scope != "token":
            reduce = getattr(torch, scope.removeprefix("seq_"))  # It is sum, mean or max.
            value = episodes.spread(torch.stack([reduce(x) for x in value.split(episodes.lengths)]))
        low, high = limit if isinstance(limit, list) else (1 / limit, limit)
        if estimator == "k1":  # k1 is a log-ratio, but its limits are given as ratios.
            rejected |= (value < math.log(low)) | (value > math.log(high))
        else:
            rejected |= value > high
    return rejected
