"""The objectives that learn from given responses: SFT, DPO and a reward model's."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.types import Example, ExampleSegments, LossTerms, Scorer, Scores, Trajectory

Pair = tuple[Sequence[Trajectory], Sequence[Trajectory]]
"""The chosen response and the rejected one."""


class SftSignals(NamedTuple):
    weight: Tensor


class PairSignals(NamedTuple):
    sign: Tensor
    """1 on the chosen response, and -1 on the rejected one."""
    reference: Tensor


def sft_examples(demonstrations: Sequence[Sequence[Trajectory]]) -> list[Example]:
    sizes = list(map(_size, demonstrations))
    return [
        Example(trajectories, SftSignals(torch.full((size,), 1 / sum(sizes))))
        for trajectories, size in zip(demonstrations, sizes, strict=True)
    ]


def sft_loss(scores: Scores, signals: SftSignals, _: ExampleSegments) -> LossTerms:
    """The mean of -log p over the assistant's tokens."""
    entropy = (signals.weight * scores.entropy).sum()
    return LossTerms(-(signals.weight * scores.logprob).sum(), {"entropy": entropy})


def pair_examples(pairs: Sequence[Pair], reference: Scorer | None) -> list[Example]:
    """A pair is one example, so it stays in one micro-batch, where its prompt stands once."""
    every = [t for pair in pairs for side in pair for t in side]
    anchors = iter(reference.score(every)) if reference else None
    examples = []
    for chosen, rejected in pairs:
        both = [*chosen, *rejected]
        sign = torch.cat([torch.ones(_size(chosen)), -torch.ones(_size(rejected))])
        anchor = torch.cat([next(anchors).logprob for _ in both]) if anchors else sign * 0
        examples.append(Example(both, PairSignals(sign, anchor)))
    return examples


def pair_loss(
    scores: Scores, signals: PairSignals, runs: ExampleSegments, *, beta: float, pairs: int
) -> LossTerms:
    """Bradley and Terry's -log sigmoid(r(chosen) - r(rejected)), as a mean over the `pairs`.

    In DPO, r is beta times the sum of log(p / reference). A reward model scores one token of each
    response, and its value there is r.
    """
    margin = beta * runs.sums(signals.sign * (scores.logprob - signals.reference))
    metrics = {"accuracy": (margin > 0).sum() / pairs, "margin": margin.sum() / pairs}
    return LossTerms(-logsigmoid(margin).sum() / pairs, metrics)


def _size(trajectories: Sequence[Trajectory]) -> int:
    return sum(len(trajectory.sampled) for trajectory in trajectories)
