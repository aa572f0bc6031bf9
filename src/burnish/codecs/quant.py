"""`quant`: every channel crosses, in 8 or 4 bits."""

import torch
from torch import Tensor

from burnish.codecs.random_stream import SPAN, RandomStreamKey
from burnish.distributed.collectives import padded
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_FRACTION_BITS = 16
"""What float32 has left beside an 8-bit level."""


class QuantizationCodec(BoundaryCodec):
    """A token's channels go in blocks, each with the float32 scale s = max |x| / L.

    x crosses as floor(x / s + u), a level from -L to L = 2^(bits - 1) - 1. u is uniform in [0, 1),
    so the mean is x. The gradient is rounded in the same way, by the draws of channels H to 2H - 1.
    """

    def __init__(self, key: RandomStreamKey, width: int, bits: int, block: int) -> None:
        super().__init__(len(key.samples), width)
        self._key, self._nibbles, self._top = key, bits == 4, 2 ** (bits - 1) - 1
        self._block = min(block, width)
        self._blocks = -(-width // self._block)

    def size(self, way: Direction) -> int:
        return self.rows * (
            4 * self._blocks + (-(-self.width // 2) if self._nibbles else self.width)
        )

    def encode(self, values: Tensor, way: Direction) -> Tensor:
        blocks = padded(values, 1, self._blocks * self._block).unflatten(1, (self._blocks, -1))
        scales = blocks.abs().amax(2) / self._top
        first = self.width * (way == "backward")
        draws = self._key.draws(range(first, first + self.width))
        noise = (draws // (SPAN >> _FRACTION_BITS)) / 2**_FRACTION_BITS
        # A value that is not finite still arrives as such, through its scale.
        levels = (values / self._each(scales)).nan_to_num_().add_(noise).floor_()
        codes = (levels.clamp_(-self._top, self._top) + self._top).to(torch.uint8)
        if self._nibbles:
            codes = padded(codes, 1, self.width + self.width % 2)
            codes = codes[:, ::2] << 4 | codes[:, 1::2]
        return as_bytes(scales, codes)

    def decode(self, payload: Tensor, way: Direction) -> Tensor:
        scales, codes = payload.tensor_split([4 * self.rows * self._blocks])
        codes = codes.view(self.rows, -1)
        if self._nibbles:
            codes = torch.stack([codes >> 4, codes & 15], 2).flatten(1)[:, : self.width]
        return (codes.float() - self._top) * self._each(scales.view(torch.float32))

    def _each(self, scales: Tensor) -> Tensor:
        """For each channel, its block's."""
        return scales.view(self.rows, -1).repeat_interleave(self._block, 1)[:, : self.width]
