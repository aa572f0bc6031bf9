"""The policy's training examples and its full objective, with importance, KL and entropy terms."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from burnish.algorithms.advantages import ScoredEpisode, is_trained, score_episodes
from burnish.algorithms.algorithm import Algorithm, AlgorithmComponent
from burnish.algorithms.correction import find_rejected, importance_weights
from burnish.algorithms.loss_check import BATCH_INPUTS
from burnish.algorithms.losses import estimate_kl, k3
from burnish.errors import BrokenComponent
from burnish.protocols import Scorer
from burnish.types import Example, ExampleSegments, LossInputs, LossTerms, Scores


def prepare_step_inputs(
    episodes: Sequence[ScoredEpisode], algorithm: Algorithm, policy: Scorer, step: int
) -> dict[str, Any]:
    """Return the loss's arguments that are the same for every micro-batch and rank of a step.

    Call this before `make_examples` and the first update, since it fills in `old_entropy`.
    """
    if algorithm.needs_old_entropy:
        score_episodes([x for x in episodes if x.old_entropy is None], policy, None, "old_entropy")
    inputs: dict[str, Any] = {"step": step}
    for name in BATCH_INPUTS.keys() & algorithm.loss.names if episodes else ():
        field = "reference_logprob" if name == "batch_ref_logprob" else BATCH_INPUTS[name]
        inputs[name] = torch.cat([getattr(item, field) for item in episodes]).float()
    return inputs


def make_examples(
    episodes: Sequence[ScoredEpisode], algorithm: Algorithm, max_tokens: int
) -> list[Example]:
    """Give each token its loss weight, and build an example for each episode that has a gradient.

    An episode with no gradient is left out, but still counts in the others' weights. `max_tokens`
    is the maximum episode length in tokens.
    """
    if not episodes:
        return []
    lengths = torch.tensor([item.episode.tokens for item in episodes], dtype=torch.float64)
    weights = _episode_weights(algorithm.aggregation, lengths, max_tokens)
    regularizer_weights = weights
    if algorithm.config.regularizer_aggregation:
        regularizer_weights = _episode_weights(
            algorithm.regularizer_aggregation, lengths, max_tokens
        )
    examples = []
    for item, weight, regularizer_weight in zip(
        episodes, weights, regularizer_weights, strict=True
    ):
        sampled, reference = item.sampler_logprob, item.reference_logprob
        if is_trained(item, algorithm):
            signals = LossInputs(
                weight=torch.full_like(sampled, weight),
                regularizer_weight=torch.full_like(sampled, regularizer_weight),
                advantage=item.advantage.float(),
                sampler_logprob=sampled,
                old_logprob=item.old_logprob,
                reference_logprob=sampled if reference is None else reference,
                old_entropy=sampled if item.old_entropy is None else item.old_entropy,
            )
            examples.append(Example(item.episode.trajectories, signals))
    return examples


def _episode_weights(aggregation: AlgorithmComponent, lengths: Tensor, longest: int) -> list[float]:
    """Call an aggregation, and check that it gives each episode a finite per-token weight."""
    result = aggregation({"lengths": lengths, "longest": longest})
    try:
        weights: list[float] = torch.as_tensor(result).expand_as(lengths).tolist()
    except (TypeError, ValueError, RuntimeError):
        weights = [math.nan]
    if not all(map(math.isfinite, weights)):
        raise BrokenComponent(
            f"{aggregation.where} should return one weight for each of `lengths`, all finite."
        )
    return weights


def policy_loss(
    scores: Scores,
    signals: LossInputs,
    episodes: ExampleSegments,
    *,
    algorithm: Algorithm,
    on_policy: bool,
    kl_coef: float,
    tokens: int,
    trained_tokens: int | None = None,
    step_inputs: Mapping[str, Any] | None = None,
    mean_correction: float = 1.0,
) -> LossTerms:
    """Compute the policy's weighted loss and its metrics on one micro-batch.

        sum of weight * correction * loss
            + regularizer weight * (kl_coef * kl - entropy_coef * entropy)

    The sum leaves out rejected tokens. The probability ratio is taken against the old log-probs in
    `signals`. With `on_policy`, as in a step's first update, the current log-probs are used as the
    old ones instead, so the ratio is exactly 1.
    `step_inputs` come from `prepare_step_inputs`, and `mean_correction` from
    `mean_importance_weight`.

    Each metric's sum is divided by `trained_tokens`, so that the micro-batches' metrics add up to a
    mean. That count is the update's `tokens` without the episodes that have no gradient. Clip
    fractions are divided by `tokens`, because a token with no advantage is never clipped.
    """
    config, logprob = algorithm.config, scores.logprob
    old_logprob = logprob.detach() if on_policy else signals.old_logprob
    inputs = {
        "logprob": logprob,
        "old_logprob": old_logprob,
        "advantage": signals.advantage,
        "entropy": scores.entropy,
    }
    if algorithm.needs_reference:
        inputs["ref_logprob"] = signals.reference_logprob
    if algorithm.needs_old_entropy:
        inputs["old_entropy"] = signals.old_entropy
    shared = {
        name: value.to(logprob.device) if isinstance(value, Tensor) else value
        for name, value in (step_inputs or {}).items()
    }
    algorithm.loss_check.run_on_micro_batch(inputs, shared, episodes.lengths)
    result = algorithm.loss({**inputs, **shared, "episode_mean": episodes.broadcast_mean})
    loss, metrics = result if isinstance(result, tuple) and len(result) == 2 else (result, {})
    if not isinstance(loss, Tensor) or loss.shape != logprob.shape or not loss.requires_grad:
        raise BrokenComponent(
            f"{algorithm.loss.where} should return a tensor with one value for each token, which "
            "depends on `logprob`. Do not sum it: the aggregation does that."
        )
    if not isinstance(metrics, dict) or not all(
        isinstance(x, int | float) or (isinstance(x, Tensor) and x.shape in ((), loss.shape))
        for x in metrics.values()
    ):
        raise BrokenComponent(
            f"{algorithm.loss.where} should give its metrics as a dict of numbers, or of tensors "
            "with one value for each token."
        )
    prefix = "" if algorithm.loss.is_builtin else "loss/extra/"
    metrics = {f"{prefix}{name}": value for name, value in metrics.items()}
    metrics["update_kl"] = k3(old_logprob, logprob)
    mismatch = (logprob.detach() if config.bypass_mode else old_logprob) - signals.sampler_logprob
    if config.correction != "none":
        weight, metrics["correction/capped"] = importance_weights(mismatch, episodes, config)
        loss = loss * weight / mean_correction
    loss = signals.weight * loss
    if config.kl_in_loss:
        metrics["kl"] = estimate_kl(logprob, signals.reference_logprob, config)
        loss = loss + signals.regularizer_weight * kl_coef * metrics["kl"]
    if config.entropy_coef:
        loss = loss - signals.regularizer_weight * config.entropy_coef * scores.entropy
    if config.rejection:
        metrics["correction/rejected"] = rejected = find_rejected(mismatch, episodes, config)
        loss = loss.masked_fill(rejected, 0)
    sums = {name: torch.as_tensor(x).detach().expand_as(loss).sum() for name, x in metrics.items()}
    measured = trained_tokens or tokens
    means = {name: x / (tokens if "clip" in name else measured) for name, x in sums.items()}
    return LossTerms(loss.sum(), means)
