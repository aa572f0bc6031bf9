"""The `quant` codec: sends every channel, quantized to 8 or 4 bits."""

import torch
from torch import Tensor

from burnish.codecs.random_stream import RANDOM_RANGE, RandomStreamKey
from burnish.distributed.collectives import padded
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_FRACTION_BITS = 16
"""The precision of the stochastic rounding noise, in bits.

A float32 has 24 significant bits, so an 8-bit level plus this noise is still exact.
"""


class QuantizationCodec(BoundaryCodec):
    """Blockwise quantization with stochastic rounding.

    Each block of a token's channels has the float32 scale s = max |x| / L, with L = 2^(bits-1) - 1.
    x is sent as the level floor(x / s + u), from -L to L. u is uniform in [0, 1), so the result is
    unbiased. Gradients are quantized in the same way, with independent random numbers u.
    """

    def __init__(self, key: RandomStreamKey, width: int, bits: int, block: int) -> None:
        super().__init__(len(key.samples), width)
        self._key, self._four_bit, self._max_level = key, bits == 4, 2 ** (bits - 1) - 1
        self._block_size = min(block, width)
        self._num_blocks = -(-width // self._block_size)
        self._code_bytes = -(-width // 2) if self._four_bit else width

    def size(self, direction: Direction) -> int:
        return self.rows * (4 * self._num_blocks + self._code_bytes)

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        blocks = padded(values, 1, self._num_blocks * self._block_size)
        scales = blocks.unflatten(1, (self._num_blocks, -1)).abs().amax(2) / self._max_level
        randoms = self._key.random_ints_for_direction(direction, self.width)
        noise = (randoms // (RANDOM_RANGE >> _FRACTION_BITS)) / 2**_FRACTION_BITS
        # `nan_to_num_` does not hide a NaN or an infinity, since its block's scale has it too.
        levels = (values / self._per_channel(scales)).nan_to_num_().add_(noise).floor_()
        codes = (levels.clamp_(-self._max_level, self._max_level) + self._max_level).to(torch.uint8)
        if self._four_bit:
            codes = padded(codes, 1, self.width + self.width % 2)
            codes = codes[:, ::2] << 4 | codes[:, 1::2]
        return as_bytes(scales, codes)

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        scales, codes = payload.tensor_split([4 * self.rows * self._num_blocks])
        codes = codes.view(self.rows, self._code_bytes)
        if self._four_bit:
            codes = torch.stack([codes >> 4, codes & 15], 2).flatten(1)[:, : self.width]
        return (codes.float() - self._max_level) * self._per_channel(scales.view(torch.float32))

    def _per_channel(self, scales: Tensor) -> Tensor:
        """Expand the blocks' scales to [rows, width]."""
        scales = scales.view(self.rows, self._num_blocks)
        return scales.repeat_interleave(self._block_size, 1)[:, : self.width]
