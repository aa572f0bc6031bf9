"""Losses for each token. All tensors are [tokens]."""

import torch
from torch import Tensor

from burnish.config.schema import AlgorithmConfig
from burnish.types import LossTerms, Scores, Signals


def clipped_surrogate(
    ratio: Tensor, advantage: Tensor, low: float, high: float
) -> tuple[Tensor, Tensor]:
    """PPO's -min(r A, clip(r, 1 - low, 1 + high) A), and where the clip cut the gradient."""
    free, clipped = -ratio * advantage, -ratio.clamp(1 - low, 1 + high) * advantage
    cut = clipped > free
    return torch.where(cut, clipped, free), cut


def kl_k3(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """q/p - log(q/p) - 1: an estimate of KL(p || q) from samples of p that is never negative."""
    log_ratio = reference_logprob - logprob
    return log_ratio.expm1() - log_ratio


def policy_loss(
    scores: Scores, signals: Signals, *, config: AlgorithmConfig, fresh: bool
) -> LossTerms:
    """The sum over tokens of weight * (clipped surrogate + kl_coef * k3).

    The ratio is to the policy that sampled. While the weights are `fresh`, that is the policy
    itself and the ratio is exactly 1. After an update, the sampler's log-probs stand for it.
    """
    old_logprob = scores.logprob.detach() if fresh else signals.sampler_logprob
    ratio = (scores.logprob - old_logprob).exp()
    surrogate, cut = clipped_surrogate(ratio, signals.advantage, config.clip_low, config.clip_high)
    loss = (signals.weight * surrogate).sum()
    metrics = {"clip_fraction": (signals.weight * cut).sum()}
    if config.kl_coef:
        metrics["kl"] = (signals.weight * kl_k3(scores.logprob, signals.reference_logprob)).sum()
        loss = loss + config.kl_coef * metrics["kl"]
    return LossTerms(loss, metrics)
