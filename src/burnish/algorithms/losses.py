"""Each token's policy loss, with any metrics. All tensors are [tokens].

Each takes what it names, as a user's own does; `docs/algorithms.md` lists what is offered.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.config.algorithm import AlgorithmConfig

Terms = tuple[Tensor, dict[str, Tensor]]

LARGEST_LOG_RATIO = 20.0
"""Past this, `exp` may overflow, and 0 times its gradient would be NaN."""


def clipped(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> Terms:
    """PPO's -min(r A, clip(r, 1 - low, 1 + high) A). With a dual clip c, at most -c A if A < 0."""
    ratio = exp(logprob - old_logprob)
    low = (ratio < 1 - config.clip_low) & (advantage < 0)
    high = (ratio > 1 + config.clip_high) & (advantage > 0)
    bounded = torch.where(low | high, ratio.clamp(1 - config.clip_low, 1 + config.clip_high), ratio)
    cuts = {"clip_fraction/low": low, "clip_fraction/high": high}
    if config.dual_clip:
        cuts["clip_fraction/dual"] = dual = (ratio > config.dual_clip) & (advantage < 0)
        bounded = torch.where(dual, config.dual_clip, bounded)
    return -bounded * advantage, {"clip_fraction": torch.stack([*cuts.values()]).any(0), **cuts}


def gspo(
    logprob: Tensor,
    old_logprob: Tensor,
    advantage: Tensor,
    episode_mean: Callable[[Tensor], Tensor],
    config: AlgorithmConfig,
) -> Terms:
    """`clipped`, where each token's ratio is the geometric mean of its episode's.

    This is the paper's GSPO-token, which is GSPO where an episode has one advantage.
    """
    log_ratio = episode_mean(logprob - old_logprob)
    return clipped(logprob, (logprob - log_ratio).detach(), advantage, config)


def cispo(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> Terms:
    """-stop_gradient(clip(r, 1 - low, 1 + high)) A log p. A clipped token keeps a gradient."""
    ratio = exp(logprob - old_logprob).detach()
    low, high = ratio < 1 - config.clip_low, ratio > 1 + config.clip_high
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    cuts = {"clip_fraction": low | high, "clip_fraction/low": low, "clip_fraction/high": high}
    return -weight * advantage * logprob, cuts


def exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp_max(LARGEST_LOG_RATIO).exp()
