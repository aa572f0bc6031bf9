"""Sample next tokens from logits, with a separate random number generator per sequence."""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from burnish.model.device import copy_to_device
from burnish.model.head import filter_logits_
from burnish.model.network import RowSampler
from burnish.types import Distribution


class SampledTokens(NamedTuple):
    """The next token of each sequence, and its log-prob. Both are [n], on the device."""

    tokens: Tensor
    logprobs: Tensor


def make_rng(key: Sequence[int]) -> np.random.Generator:
    """Create a random number generator that is seeded with the integers in `key`."""
    # The length is included because NumPy treats the seeds (1, 2) and (1, 2, 0) as equal.
    return np.random.default_rng([len(key), *key])


class TokenRng:
    """The random number generator for sampling one response.

    The random numbers for a token depend only on the seed and the token's index in the response.
    """

    def __init__(self, seed: Sequence[int], first_token: int = 0) -> None:
        self._seed, self._first_token = seed, first_token
        self._generator: np.random.Generator | None = None

    def draw(self, size: int) -> np.ndarray:
        """Return the noise for sampling the next token: [2, size] values from Exp(1).

        `size` must be the same in every call.
        """
        if self._generator is None:
            self._generator = make_rng(self._seed)
            self._generator.standard_exponential((self._first_token, 2, size), np.float32)
        return self._generator.standard_exponential((2, size), np.float32)


def sample_tokens(
    logits: Tensor,
    distributions: Sequence[Distribution],
    rngs: Sequence[TokenRng],
    kernel: RowSampler | None = None,
) -> SampledTokens:
    """Sample a token for each row of `logits` [n, vocabulary], which this may overwrite.

    It applies each row's temperature, top-k and top-p. At temperature 0 it is greedy.
    """
    sample = partial(_sample_one_distribution, kernel or sample_rows)
    rows_by_distribution: dict[Distribution, list[int]] = {}
    for row, distribution in enumerate(distributions):
        rows_by_distribution.setdefault(distribution, []).append(row)
    if len(rows_by_distribution) == 1:
        return sample(logits, distributions[0], rngs)
    tokens, logprobs = logits.new_empty(len(rngs), dtype=torch.long), logits.new_empty(len(rngs))
    for distribution, rows in rows_by_distribution.items():
        index = copy_to_device(torch.tensor(rows), logits.device)
        part = sample(logits[index], distribution, [rngs[row] for row in rows])
        tokens[index], logprobs[index] = part
    return SampledTokens(tokens, logprobs)


def _sample_one_distribution(
    kernel: RowSampler, logits: Tensor, distribution: Distribution, rngs: Sequence[TokenRng]
) -> SampledTokens:
    """Sample rows that share a temperature, top-k and top-p. Row n uses the generator `rngs[n]`."""
    filter_logits_(logits, distribution)
    bucket_size, noise = math.isqrt(logits.shape[1] - 1) + 1, None
    if distribution.temperature != 0:
        noise = copy_to_device(
            torch.from_numpy(np.array([rng.draw(bucket_size) for rng in rngs])), logits.device
        )
    return SampledTokens(*kernel(logits, noise, bucket_size))


def sample_rows(logits: Tensor, noise: Tensor | None, bucket_size: int) -> tuple[Tensor, Tensor]:
    """Sample a token from each row of `logits`. Returns the tokens and their log-probs.

    `noise` holds [n, 2, bucket_size] samples of Exp(1). If it is None, the choice is greedy.

    This uses the exponential race, a form of the Gumbel-max trick: argmax(p / E), with E ~ Exp(1).
    Batching may change the last bits of the logits. With inverse CDF sampling, that would shift
    every later boundary and often change a rare token. The argmax changes only on a near tie.
    The race has two levels: first among buckets of `bucket_size` tokens, and then within the
    winning bucket. That is still exact, and needs only 2 sqrt(vocabulary) random numbers.
    """
    weights = logits.sub_(logits.amax(-1, keepdim=True)).exp()
    vocabulary = logits.shape[1]
    # The softmax denominator is also computed from the bucket sums. PyTorch sums a whole row in a
    # different order when the batch has only one row, so with a direct sum the log-prob's last bits
    # would depend on the batch.
    whole, rest = weights.tensor_split([(vocabulary - 1) // bucket_size * bucket_size], 1)
    buckets = torch.cat(
        [whole.unflatten(1, (-1, bucket_size)).sum(-1), rest.sum(-1, keepdim=True)], 1
    )
    if noise is None:
        tokens = logits.argmax(-1, keepdim=True)
    else:
        noise = noise.clamp_min(1e-30)
        first = bucket_size * (buckets / noise[:, 0, : buckets.shape[1]]).argmax(-1, keepdim=True)
        members = first + torch.arange(bucket_size, device=logits.device)
        within = weights.gather(1, members.clamp_max(vocabulary - 1)) * (members < vocabulary)
        tokens = (first + (within / noise[:, 1]).argmax(-1, keepdim=True)).clamp_max(vocabulary - 1)
    return tokens[:, 0], logits.gather(1, tokens)[:, 0] - buckets.sum(-1).log()
