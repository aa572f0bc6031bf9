"""What PPO's critic is trained on."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from burnish.algorithms.advantages import ScoredEpisode
from burnish.types import Example, ExampleSegments, LossTerms, Scores


class ValueSignals(NamedTuple):
    weight: Tensor
    target: Tensor
    old_value: Tensor


def value_examples(assessed: Sequence[ScoredEpisode]) -> list[Example]:
    """A token mean, whatever the policy's aggregation."""
    tokens = sum(item.episode.tokens for item in assessed)
    return [
        Example(
            item.episode.trajectories,
            ValueSignals(torch.full_like(item.value, 1 / tokens), item.target, item.value),
        )
        for item in assessed
        if item.value is not None and item.target is not None
    ]


def value_loss(
    scores: Scores, signals: ValueSignals, _: ExampleSegments, *, clip: float | None
) -> LossTerms:
    """max((V - R)^2, (clip(V, old - c, old + c) - R)^2) / 2"""
    error = (scores.value - signals.target).square()
    cut = torch.zeros_like(error, dtype=torch.bool)
    if clip is not None:
        held = scores.value.clamp(signals.old_value - clip, signals.old_value + clip)
        cut = (held - signals.target).square() > error
        error = torch.where(cut, (held - signals.target).square(), error)
    return LossTerms(
        (signals.weight * error).sum() / 2, {"clip_fraction": (signals.weight * cut).sum()}
    )


def explained_variance(examples: Sequence[Example]) -> float:
    """1 - var(target - value) / var(target): 0 for a constant guess, and 1 for a perfect one."""
    if not examples:
        return float("nan")
    _, target, value = (torch.cat(x) for x in zip(*(e.signals for e in examples), strict=True))
    spread = target.var(correction=0).item()
    return 1 - (target - value).var(correction=0).item() / spread if spread else float("nan")
