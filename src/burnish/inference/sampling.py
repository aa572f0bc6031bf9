"""Drawing tokens, each sequence from its own random stream."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.model.device import send
from burnish.model.distribution import make_policy_
from burnish.types import Distribution


class SampledTokens(NamedTuple):
    """Both [n], on the device."""

    tokens: Tensor
    logprobs: Tensor


def open_stream(key: Sequence[int]) -> np.random.Generator:
    # With its length, because NumPy seeds (1, 2) and (1, 2, 0) alike.
    return np.random.default_rng([len(key), *key])


def choose(
    logits: Tensor, distribution: Distribution, streams: Sequence[np.random.Generator]
) -> SampledTokens:
    """A token for each row of `logits`, which this overwrites."""
    policy = make_policy_(logits, distribution)
    greedy = distribution.temperature == 0
    tokens = policy.logprobs.argmax(-1) if greedy else draw(policy.probs, streams)
    return SampledTokens(tokens, policy.logprobs.gather(1, tokens[:, None])[:, 0])


def draw(probs: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
    """One token for each row of `probs` [n, vocabulary], using only that row's stream.

    Batching changes the last bits of logits. With an inverse CDF, that would shift every later
    boundary and often change a rare token. A race (argmax of p / E, with E exponential) changes
    only on a near tie. Racing buckets of tokens, then the winner's tokens, is as exact as racing
    all tokens, and takes 2 sqrt(vocabulary) random numbers.
    """
    rows, vocabulary = probs.shape
    side = math.isqrt(vocabulary - 1) + 1
    probs = torch.nn.functional.pad(probs, (0, side * side - vocabulary)).view(rows, side, side)

    times = np.stack([stream.standard_exponential((2, side), np.float32) for stream in streams])
    clocks = send(torch.from_numpy(times), probs.device).clamp_min(1e-30)
    bucket = (probs.sum(-1) / clocks[:, 0]).argmax(-1)
    within = (probs[torch.arange(rows, device=probs.device), bucket] / clocks[:, 1]).argmax(-1)
    return bucket * side + within
