"""The keyed random numbers. Both ends of a boundary derive them, so no index is ever sent.

They are SplitMix64's. Torch has no unsigned 64-bit arithmetic, but int64 wraps to the same bits.
"""

from typing import NamedTuple

import torch
from torch import Tensor

SPAN = 2**53
"""Every draw is below this."""


class RandomStreamKey(NamedTuple):
    """Of the tokens of a micro-batch at one boundary."""

    seed: int
    layer: int
    step: int
    samples: Tensor
    positions: Tensor
    """Both int64 [rows]."""

    def draws(self, channels: range) -> Tensor:
        """u_j for each token and channel j: int64 [rows, channels], uniform in [0, SPAN)."""
        state = torch.zeros((), dtype=torch.long, device=self.samples.device)
        each = torch.arange(channels.start, channels.stop, device=state.device)
        fixed = map(_signed, (self.seed, self.layer, self.step))
        parts: list[Tensor | int] = [*fixed, self.samples[:, None], self.positions[:, None], each]
        for part in parts:
            state = _mix(state ^ part)
        return _shifted(state, 11)


def _mix(z: Tensor) -> Tensor:
    """In place."""
    z += _signed(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        z.bitwise_xor_(_shifted(z, shift)).mul_(_signed(factor))
    return z.bitwise_xor_(_shifted(z, 31))


def _shifted(z: Tensor, bits: int) -> Tensor:
    """A logical shift: zeros come in, where `>>` would repeat the sign."""
    return (z >> bits).bitwise_and_(2 ** (64 - bits) - 1)


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63
