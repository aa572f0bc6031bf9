"""The examples and losses of the offline algorithms: SFT, DPO and reward modeling."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from burnish.protocols import Scorer
from burnish.types import Example, ExampleSegments, LossTerms, Scores, Trajectory

Pair = tuple[Sequence[Trajectory], Sequence[Trajectory]]
"""A preference pair: the trajectories of the chosen response, and those of the rejected one."""


class SftSignals(NamedTuple):
    """The SFT loss's input: each token's weight, [tokens]."""

    weight: Tensor


class PairSignals(NamedTuple):
    """The per-token inputs of the preference loss. Both [tokens]."""

    sign: Tensor
    """1 on the chosen response, and -1 on the rejected one."""
    reference: Tensor
    """The reference model's log-probs, or zeros if there is no reference model."""


def sft_examples(demonstrations: Sequence[Sequence[Trajectory]]) -> list[Example]:
    """Build one example for each demonstration, with weights that give a mean over all tokens."""
    sizes = list(map(_count_tokens, demonstrations))
    return [
        Example(trajectories, SftSignals(torch.full((size,), 1 / sum(sizes))))
        for trajectories, size in zip(demonstrations, sizes, strict=True)
    ]


def sft_loss(scores: Scores, signals: SftSignals, _: ExampleSegments) -> LossTerms:
    """The cross-entropy loss: the mean of -log p over the assistant's tokens."""
    entropy = (signals.weight * scores.entropy).sum()
    return LossTerms(-(signals.weight * scores.logprob).sum(), {"entropy": entropy})


def pair_examples(pairs: Sequence[Pair], reference: Scorer | None) -> list[Example]:
    """Build one example per preference pair, so that both responses share a micro-batch."""
    trajectories = [t for pair in pairs for side in pair for t in side]
    scores = iter(reference.score(trajectories)) if reference else None
    examples = []
    for chosen, rejected in pairs:
        both = [*chosen, *rejected]
        sign = torch.cat([torch.ones(_count_tokens(chosen)), -torch.ones(_count_tokens(rejected))])
        logprob = torch.cat([next(scores).logprob for _ in both]) if scores else sign * 0
        examples.append(Example(both, PairSignals(sign, logprob)))
    return examples


def pair_loss(
    scores: Scores, signals: PairSignals, segments: ExampleSegments, *, beta: float, pairs: int
) -> LossTerms:
    """The Bradley-Terry loss, -log sigmoid(r(chosen) - r(rejected)), averaged over `pairs`.

    In DPO, r is beta times the sum of log(p / reference). A reward model scores one token of each
    response, and its value there is r.
    """
    margin = beta * segments.sum_per_example(signals.sign * (scores.logprob - signals.reference))
    metrics = {"accuracy": (margin > 0).sum() / pairs, "margin": margin.sum() / pairs}
    return LossTerms(-logsigmoid(margin).sum() / pairs, metrics)


def _count_tokens(trajectories: Sequence[Trajectory]) -> int:
    return sum(len(trajectory.sampled) for trajectory in trajectories)
