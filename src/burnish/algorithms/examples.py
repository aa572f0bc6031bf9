"""Turns episodes with advantages into the training examples of one policy update."""

import math
from collections.abc import Sequence

import torch

from burnish.algorithms.advantages import ScoredEpisode, is_trained
from burnish.algorithms.algorithm import Algorithm
from burnish.errors import BrokenComponent
from burnish.types import Example, LossInputs


def make_examples(
    episodes: Sequence[ScoredEpisode], algorithm: Algorithm, longest: int
) -> list[Example]:
    """Give each token its loss weight, and build an example for each episode that has a gradient.

    An episode with no gradient is left out, but still counts in the others' weights. `longest` is
    the maximum episode length in tokens.
    """
    if not episodes:
        return []
    lengths = torch.tensor([item.episode.tokens for item in episodes], dtype=torch.float64)
    result = algorithm.aggregation({"lengths": lengths, "longest": longest})
    try:
        weights = torch.as_tensor(result).expand_as(lengths).tolist()
    except (TypeError, ValueError, RuntimeError):
        weights = [math.nan]
    if not all(map(math.isfinite, weights)):
        raise BrokenComponent(
            f"{algorithm.aggregation.where} should return one weight for each of `lengths`, all "
            "finite."
        )
    examples = []
    for item, weight in zip(episodes, weights, strict=True):
        sampled, reference = item.sampler_logprob, item.reference_logprob
        if is_trained(item, algorithm):
            signals = LossInputs(
                weight=torch.full_like(sampled, weight),
                advantage=item.advantage.float(),
                sampler_logprob=sampled,
                old_logprob=item.old_logprob,
                reference_logprob=sampled if reference is None else reference,
            )
            examples.append(Example(item.episode.trajectories, signals))
    return examples
