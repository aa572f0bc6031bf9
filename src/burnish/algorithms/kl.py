"""Per-token estimators of KL(p || q), for policy p and reference model q, on tokens from p."""

from torch import Tensor

from burnish.algorithms.losses import MAX_LOG_RATIO
from burnish.config.algorithm import AlgorithmConfig


def k1(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Estimate the KL as log(p/q). It is unbiased, but as a loss its expected gradient is 0."""
    return logprob - reference_logprob


def k2(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Estimate the KL as log(p/q)^2 / 2. As a loss, its expected gradient is that of the KL."""
    return (logprob - reference_logprob).square() / 2


def k3(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """Estimate the KL as q/p - log(q/p) - 1. It is unbiased and never negative."""
    log_ratio = (reference_logprob - logprob).clamp_max(MAX_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def estimate_kl(logprob: Tensor, reference_logprob: Tensor, config: AlgorithmConfig) -> Tensor:
    """Apply the configured estimator and clamp. The default is k3 in a loss, k1 in a reward."""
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
