"""The terms of the policy loss: each algorithm's per-token loss, KL estimators and aggregations.

A loss function returns a loss and metrics for each token. Like a user's loss, it receives the
arguments that it names; `docs/reference/algorithms.md` lists them. A KL estimator estimates
KL(policy || reference) at each token that the policy sampled. An aggregation (verl's
`loss_agg_mode`) maps the episode lengths to the weight of each episode's tokens, before the update
is split in any way.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from burnish.config.algorithm import AlgorithmConfig

LossAndMetrics = tuple[Tensor, dict[str, Tensor]]

_MAX_LOG_RATIO = 20.0
"""The cap on a log-ratio, so that `exp` cannot overflow. An infinite ratio would give a NaN
gradient even where it is multiplied by 0."""


def clipped(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> LossAndMetrics:
    """PPO's clipped surrogate loss: -min(r A, clip(r, 1 - low, 1 + high) A).

    r is the probability ratio and A the advantage. With a dual clip c, the loss is at most -c A
    where A < 0.
    """
    ratio = clamped_exp(logprob - old_logprob)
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
    ratio = clamped_exp(logprob - old_logprob).detach()
    low, high = ratio < 1 - config.clip_low, ratio > 1 + config.clip_high
    weight = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
    return -weight * advantage * logprob, _clip_metrics(low, high)


def sapo(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> Tensor:
    """SAPO's loss, in which a soft gate replaces the clip: -(4 / tau) sigmoid(tau (r - 1)) A."""
    tau = torch.where(advantage > 0, config.tau_pos, config.tau_neg)
    return -4 / tau * (tau * (clamped_exp(logprob - old_logprob) - 1)).sigmoid() * advantage


def dppo_tv(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> LossAndMetrics:
    """DPPO's loss with the binary total variation |p - old p| as its divergence."""
    divergence = (logprob.detach().exp() - old_logprob.exp()).abs()
    return _dppo(divergence, logprob, old_logprob, advantage, config)


def dppo_kl(
    logprob: Tensor, old_logprob: Tensor, advantage: Tensor, config: AlgorithmConfig
) -> LossAndMetrics:
    """DPPO's loss with the binary KL(old || current) as its divergence.

    The two outcomes of that KL are the sampled token, and all other tokens together.
    """
    new = logprob.detach()
    rest, old_rest = (-x.expm1() + 1e-8 for x in (new, old_logprob))
    divergence = old_logprob.exp() * (old_logprob - new) + old_rest * (old_rest / rest).log()
    return _dppo(divergence, logprob, old_logprob, advantage, config)


def _dppo(
    divergence: Tensor,
    logprob: Tensor,
    old_logprob: Tensor,
    advantage: Tensor,
    config: AlgorithmConfig,
) -> LossAndMetrics:
    """DPPO's loss: -detach(r) A logprob, where r is the probability ratio and A the advantage.

    It is 0 for a token whose `divergence` exceeds its limit, if the update would increase it.
    """
    ratio = clamped_exp(logprob - old_logprob).detach()
    low = (divergence > config.clip_low) & (ratio < 1) & (advantage < 0)
    high = (divergence > config.clip_high) & (ratio > 1) & (advantage > 0)
    weight = ratio.clamp_max(config.dual_clip) if config.dual_clip else ratio
    return -weight.masked_fill(low | high, 0) * advantage * logprob, _clip_metrics(low, high)


def gmpo(
    logprob: Tensor,
    old_logprob: Tensor,
    advantage: Tensor,
    episode_mean: Callable[[Tensor], Tensor],
    config: AlgorithmConfig,
) -> LossAndMetrics:
    """GMPO's loss: -A times the geometric mean of the episode's ratios, each clipped first.

    As in PPO, a ratio is clipped only on the side that the advantage pushes it toward.
    """
    log_ratio = logprob - old_logprob
    low = (log_ratio < -config.clip_low) & (advantage < 0)
    high = (log_ratio > config.clip_high) & (advantage > 0)
    bounded = log_ratio.masked_fill(low, -config.clip_low).masked_fill(high, config.clip_high)
    return -clamped_exp(episode_mean(bounded)) * advantage, _clip_metrics(low, high)


def reinforce(logprob: Tensor, advantage: Tensor) -> Tensor:
    """The plain policy gradient loss, as in GPG: -A logprob, with no ratio and no clip."""
    return -advantage * logprob


def _clip_metrics(low: Tensor, high: Tensor) -> dict[str, Tensor]:
    return {"clip_fraction": low | high, "clip_fraction/low": low, "clip_fraction/high": high}


def clamped_exp(log_ratio: Tensor) -> Tensor:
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
