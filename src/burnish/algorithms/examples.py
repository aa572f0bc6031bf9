"""From assessed episodes to what one update of the policy trains on."""

import math
from collections.abc import Sequence

import torch

from burnish.algorithms.advantages import ScoredEpisode, is_trained
from burnish.algorithms.algorithm import Algorithm
from burnish.errors import BrokenPart
from burnish.types import Example, LossInputs


def make_examples(
    assessed: Sequence[ScoredEpisode], algorithm: Algorithm, longest: int
) -> list[Example]:
    """An episode that has no gradient is not run, but still counts in the others' weights.

    `longest` is the limit on an episode's tokens.
    """
    if not assessed:
        return []
    lengths = torch.tensor([item.episode.tokens for item in assessed], dtype=torch.float64)
    result = algorithm.aggregation({"lengths": lengths, "longest": longest})
    try:
        weights = torch.as_tensor(result).expand_as(lengths).tolist()
    except (TypeError, ValueError, RuntimeError):
        weights = [math.nan]
    if not all(map(math.isfinite, weights)):
        raise BrokenPart(
            f"{algorithm.aggregation.where} should return one weight for each of `lengths`, all "
            "finite."
        )
    examples = []
    for item, weight in zip(assessed, weights, strict=True):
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
