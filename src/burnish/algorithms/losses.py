"""The terms of the policy loss: PPO's clipped loss, GSPO, CISPO, KL estimators and aggregations.

A loss returns a loss and metrics for each token. Like a user's loss, it receives the arguments that
it names; `docs/reference/algorithms.md` lists them. A KL estimator estimates KL(p || q) at each
token from the policy p, for the reference model q. An aggregation (verl's `loss_agg_mode`) maps the
episode lengths to the weight of each episode's tokens, before the update is split in any way.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.config.algorithm import AlgorithmConfig

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]

_MAX_LOG_RATIO = 20.0
"""The cap on a log-ratio. Above it `exp` may overflow, and 0 times its gradient would be NaN."""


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
    any_clipped = torch.stack([*metrics.values()]).any(0)
    return -bounded * advantage, {"clip_fraction": any_clipped, **metrics}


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
    """CISPO's loss: -detach(clipped ratio) * advantage * logprob. Clipping keeps the gradient."""
    ratio = exp(logprob - old_logprob).detach()
    low, high = ratio < 1 - config.clip_low, ratio > 1 + config.clip_high
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    metrics = {"clip_fraction": low | high, "clip_fraction/low": low, "clip_fraction/high": high}
    return -weight * advantage * logprob, metrics


def exp(log_ratio: Tensor) -> Tensor:
    """Turn a log-ratio into a ratio, clamped so that it cannot overflow."""
    return log_ratio.clamp_max(_MAX_LOG_RATIO).exp()


def k1(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Estimate the KL as log(policy / reference). It is unbiased, but its mean gradient is 0."""
    return logprob - reference_logprob


def k2(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Estimate the KL as log(policy / reference)^2 / 2. Its mean gradient is that of the KL."""
    return (logprob - reference_logprob).square() / 2


def k3(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Estimate the KL as r - log r - 1, with r = reference / policy. It is unbiased and >= 0."""
    log_ratio = (reference_logprob - logprob).clamp_max(_MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def estimate_kl(logprob: Tensor, reference_logprob: Tensor, config: AlgorithmConfig) -> Tensor:
    """Estimate each token's KL as configured: by default k3 in a loss, and k1 in a reward."""
    default = k3 if config.kl_in == "loss" else k1
    estimator = {"k1": k1, "k2": k2, "k3": k3}.get(config.kl_estimator, default)
    kl = estimator(logprob, reference_logprob)
    return kl if config.kl_clamp is None else kl.clamp(-config.kl_clamp, config.kl_clamp)


def adapt_kl_coef(coef: float, kl: float, episodes: int, config: AlgorithmConfig) -> float:
    """Return the next KL coefficient, by the adaptive controller of Ziegler et al. (2019)."""
    if config.kl_target is None or kl != kl:
        return coef
    error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
    return coef * (1 + error * min(episodes / config.kl_horizon, 1))


def token_mean(lengths: Tensor) -> Tensor:
    """Return each episode's per-token loss weight for a mean over all tokens."""
    return torch.ones_like(lengths) / lengths.sum()


def sequence_mean(lengths: Tensor) -> Tensor:
    """Return per-token loss weights for a mean within each episode, then over episodes."""
    return 1 / (len(lengths) * lengths)


def sequence_sum(lengths: Tensor) -> Tensor:
    """Return per-token loss weights for a sum within each episode, then a mean over episodes."""
    return torch.ones_like(lengths) / len(lengths)


def constant(lengths: Tensor, longest: int) -> Tensor:
    """Return Dr. GRPO's per-token loss weights: 1 / (episodes * the length limit `longest`)."""
    return torch.ones_like(lengths) / (len(lengths) * longest)
