"""Counter-based random numbers that sender and receiver both compute, so no mask is ever sent.

The generator is SplitMix64. PyTorch has no uint64 arithmetic, but int64 wraps to the same bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from burnish.distributed.pipeline_transfer import Direction

RANDOM_RANGE = 2**53
"""The exclusive upper bound of the random integers."""


class RandomStreamKey(NamedTuple):
    """The seed of a codec's random numbers, for one micro-batch's tokens at one layer boundary."""

    seed: int
    layer: int
    step: int
    samples: Tensor
    positions: Tensor
    """Each token's position in its sequence, int64 [rows]. `samples` has each token's sample id."""

    def random_ints(self, channels: range) -> Tensor:
        """Return int64 [rows, channels], uniform in [0, RANDOM_RANGE)."""
        state = torch.zeros((), dtype=torch.long, device=self.samples.device)
        channel_ids = torch.arange(channels.start, channels.stop, device=state.device)
        fixed = map(_to_int64, (self.seed, self.layer, self.step))
        tokens = self.samples[:, None], self.positions[:, None]
        parts: list[Tensor | int] = [*fixed, *tokens, channel_ids]
        for part in parts:
            state = _mix(state ^ part)
        return _logical_shift(state, 11)

    def random_ints_for_direction(self, direction: Direction, width: int) -> Tensor:
        """Return random integers, [rows, width], that are independent in the two directions.

        Forward uses the stream's channels 0 to width - 1, and backward uses the next `width`.
        """
        first = width * (direction == "backward")
        return self.random_ints(range(first, first + width))


def _mix(z: Tensor) -> Tensor:
    """Apply one SplitMix64 step, in place."""
    z += _to_int64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z.bitwise_xor_(_logical_shift(z, shift)).mul_(_to_int64(factor))
    return z.bitwise_xor_(_logical_shift(z, 31))


def _logical_shift(z: Tensor, bits: int) -> Tensor:
    """Shift right and fill with zeros. `>>` alone would repeat the sign bit."""
    return (z >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _to_int64(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
