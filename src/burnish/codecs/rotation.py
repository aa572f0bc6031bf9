"""The `rotation` codec: randomly rotates each token's vector, and quantizes it to a few levels.

The method is that of EDEN (Vargaftik et al. 2022), with the outlier channels sent separately.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from burnish.codecs.random_stream import RANDOM_RANGE, RandomStreamKey
from burnish.distributed.collectives import padded
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_WORD_BYTES = 7
"""The size of one word: an integer that packs several quantized values as its digits.

Seven bytes are 56 bits, which fit in an int64.
"""


class _Quantizer(NamedTuple):
    """Evenly spaced levels, centered on 0."""

    levels: int
    spacing: float
    """The distance between levels, in standard deviations.

    It minimizes the squared error for normally distributed values (Max, 1960).
    """
    digits_per_word: int


# An error in a hidden state changes the policy that is differentiated, which biases the gradient.
# An error in a gradient only adds noise, which averages out over the tokens.
_QUANTIZERS: dict[Direction, _Quantizer] = {
    "forward": _Quantizer(levels=5, spacing=0.843, digits_per_word=24),
    "backward": _Quantizer(levels=2, spacing=1.596, digits_per_word=56),
}


class RotationCodec(BoundaryCodec):
    """Rotates each token's vector randomly, and then quantizes it.

    A hidden state takes 2.3 bits per channel, and its outlier channels are sent separately. A
    gradient takes 1 bit per channel.

    The rotation is a random sign for each channel, followed by the Hartley transform. The rotated
    values z are nearly normally distributed, even if the channels differ in magnitude. The receiver
    multiplies their quantized levels q by |z|^2 / (z . q), so the error is orthogonal to z and does
    not shrink z.
    """

    def __init__(self, key: RandomStreamKey, width: int, outliers: int) -> None:
        super().__init__(len(key.samples), width)
        self._key = key
        self._outliers: dict[Direction, int] = {"forward": outliers, "backward": 0}

    def size(self, direction: Direction) -> int:
        return self.rows * sum(self._bytes_per_token(direction))

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        levels, spacing, digits_per_word = _QUANTIZERS[direction]
        channels = values.abs().topk(self._outliers[direction]).indices
        outliers = values.gather(1, channels).bfloat16()
        rotated = _hartley(values.scatter(1, channels, 0) * self._signs(direction))
        # Dividing by the largest value keeps the squares of tiny gradients from underflowing.
        largest = rotated.abs().amax(1, keepdim=True)
        rotated = (rotated / largest).nan_to_num_()
        mean_square = rotated.square().mean(1, keepdim=True)
        normalized = (rotated / (spacing * mean_square.sqrt())).nan_to_num_()
        digits = (normalized + levels / 2).floor_().clamp_(0, levels - 1)
        mean_product = (rotated * (digits - (levels - 1) / 2)).mean(1, keepdim=True)
        # A NaN or an infinity is not hidden: it arrives as an outlier, or through `largest`.
        scales = largest * (mean_square / mean_product).nan_to_num_()
        digits = padded(digits.long(), 1, self._words(direction) * digits_per_word)
        packed = _to_digits(_to_words(digits, levels, digits_per_word), 256, _WORD_BYTES)
        return as_bytes(scales, outliers, channels.short(), packed.to(torch.uint8))

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        levels, _, digits_per_word = _QUANTIZERS[direction]
        sizes = self._bytes_per_token(direction)
        scales, outliers, channels, packed = (
            part.view(dtype).view(self.rows, size // dtype.itemsize)
            for part, size, dtype in zip(
                payload.split([self.rows * size for size in sizes]),
                sizes,
                (torch.float32, torch.bfloat16, torch.int16, torch.uint8),
                strict=True,
            )
        )
        digits = _to_digits(_to_words(packed.long(), 256, _WORD_BYTES), levels, digits_per_word)
        rotated = (digits[:, : self.width].float() - (levels - 1) / 2) * scales
        values = _hartley(rotated) * self._signs(direction)
        return values.scatter_(1, channels.long() % 2**16, outliers.float())  # Channels are uint16.

    def _bytes_per_token(self, direction: Direction) -> list[int]:
        """Return the bytes per token of the scale, outlier values, outlier indices and levels."""
        outliers = self._outliers[direction]
        return [4, 2 * outliers, 2 * outliers, _WORD_BYTES * self._words(direction)]

    def _words(self, direction: Direction) -> int:
        return -(-self.width // _QUANTIZERS[direction].digits_per_word)

    def _signs(self, direction: Direction) -> Tensor:
        randoms = self._key.random_ints_for_direction(direction, self.width)
        return torch.where(randoms < RANDOM_RANGE // 2, -1.0, 1.0)


def _hartley(values: Tensor) -> Tensor:
    """Apply the Hartley transform to each row. It is orthogonal, and is its own inverse."""
    if not len(values):  # An FFT refuses an empty batch.
        return values
    spectrum = torch.fft.fft(values, norm="ortho")
    return spectrum.real - spectrum.imag


def _to_words(digits: Tensor, base: int, digits_per_word: int) -> Tensor:
    """Pack each run of `digits_per_word` digits into an integer, least significant digit first."""
    place_values = base ** torch.arange(digits_per_word, device=digits.device)
    return (digits.unflatten(1, (-1, digits_per_word)) * place_values).sum(2)


def _to_digits(words: Tensor, base: int, digits_per_word: int) -> Tensor:
    """Invert `_to_words`."""
    place_values = base ** torch.arange(digits_per_word, device=words.device)
    return (words[:, :, None] // place_values % base).flatten(1)
