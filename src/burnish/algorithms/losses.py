"""The built-in policy losses: PPO's clipped surrogate, GSPO and CISPO.

Each returns a per-token loss and per-token metrics. All tensors are [tokens]. Like a user's loss,
each receives the arguments that it names; `docs/algorithms.md` lists those available.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.config.algorithm import AlgorithmConfig

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]

MAX_LOG_RATIO = 20.0
"""Above this, `exp` may overflow, and 0 times its gradient would be NaN."""


def clipped(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> LossAndMetrics:
    """PPO's clipped surrogate loss: -min(r A, clip(r, 1 - low, 1 + high) A).

    r is the probability ratio and A the advantage. With a dual clip c, the loss is at most -c A
    where A < 0.
    """
    ratio = exp(logprob - old_logprob)
    low = (ratio < 1 - config.clip_low) & (advantage < 0)
    high = (ratio > 1 + config.clip_high) & (advantage > 0)
    bounded = torch.where(low | high, ratio.clamp(1 - config.clip_low, 1 + config.clip_high), ratio)
    metrics = {"clip_fraction/low": low, "clip_fraction/high": high}
    if config.dual_clip:
        metrics["clip_fraction/dual"] = dual = (ratio > config.dual_clip) & (advantage < 0)
        bounded = torch.where(dual, config.dual_clip, bounded)
    return -bounded * advantage, {
        "clip_fraction": torch.stack([*metrics.values()]).any(0),
        **metrics,
    }


def gspo(
    logprob: Tensor,
    old_logprob: Tensor,
    advantage: Tensor,
    episode_mean: Callable[[Tensor], Tensor],
    config: AlgorithmConfig,
) -> LossAndMetrics:
    """GSPO: the clipped loss, with each token's ratio replaced by its episode's geometric mean.

    This is the paper's GSPO-token, which equals GSPO when an episode has a single advantage.
    """
    log_ratio = episode_mean(logprob - old_logprob)
    return clipped(logprob, (logprob - log_ratio).detach(), advantage, config)


def cispo(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> LossAndMetrics:
    """CISPO: -stop_gradient(clip(r, 1 - low, 1 + high)) A log p. Clipped tokens keep a gradient."""
    ratio = exp(logprob - old_logprob).detach()
    low, high = ratio < 1 - config.clip_low, ratio > 1 + config.clip_high
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    metrics = {"clip_fraction": low | high, "clip_fraction/low": low, "clip_fraction/high": high}
    return -weight * advantage * logprob, metrics


def exp(log_ratio: Tensor) -> Tensor:
    """Turn a log-ratio into a ratio, clamped so that it cannot overflow."""
    return log_ratio.clamp_max(MAX_LOG_RATIO).exp()
