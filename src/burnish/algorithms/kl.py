"""The KL divergence of the policy p from the initial model q, from tokens that p sampled."""

from torch import Tensor

from burnish.algorithms.losses import LARGEST_LOG_RATIO
from burnish.config.algorithm import AlgorithmConfig


def k1(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """log(p/q). It is unbiased, but as a loss its gradient is 0 on average."""
    return logprob - reference_logprob


def k2(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """log(p/q)^2 / 2. As a loss, its gradient is on average that of the KL."""
    return (logprob - reference_logprob).square() / 2


def k3(logprob: Tensor, reference_logprob: Tensor) -> Tensor:
    """q/p - log(q/p) - 1. It is unbiased, and never negative."""
    log_ratio = (reference_logprob - logprob).clamp_max(LARGEST_LOG_RATIO)
    return log_ratio.expm1() - log_ratio


def estimate_kl(logprob: Tensor, reference_logprob: Tensor, config: AlgorithmConfig) -> Tensor:
    usual = k3 if config.kl_in == "loss" else k1
    estimator = {"k1": k1, "k2": k2, "k3": k3}.get(config.kl_estimator, usual)
    kl = estimator(logprob, reference_logprob)
    return kl if config.kl_clamp is None else kl.clamp(-config.kl_clamp, config.kl_clamp)


def adapt_kl_coef(coef: float, kl: float, episodes: int, config: AlgorithmConfig) -> float:
    """The controller of Ziegler et al. (2019): the next step's weight, after one with this `kl`."""
    if config.kl_target is None or kl != kl:
        return coef
    error = min(max(kl / config.kl_target - 1, -0.2), 0.2)
    return coef * (1 + error * min(episodes / config.kl_horizon, 1))
