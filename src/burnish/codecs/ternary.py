"""The `ternary` codec: sends each token's largest channels, and the rest at 1.6 bits each."""

import torch
from torch import Tensor

from burnish.codecs.random_stream import RANDOM_RANGE, RandomStreamKey
from burnish.distributed.collectives import padded
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_DIGITS_PER_BYTE = 5
"""A byte holds five ternary digits, since 3^5 = 243."""
_ZERO_THRESHOLD = 0.612
"""Values within this many standard deviations of 0 are rounded to 0. For normally distributed
values, that gives three levels their least squared error (Max, 1960)."""


class TernaryCodec(BoundaryCodec):
    """Sends the outlier channels in bfloat16, and a random rotation of the others as -1, 0 or 1.

    The rotation is a random sign for each channel, followed by the Hartley transform. It makes the
    values z nearly normal, whatever the channels' sizes were. Their levels q arrive multiplied by
    |z|^2 / (z . q), so the error is orthogonal to z and does not shrink it. Gradients are sent
    likewise, with the random numbers of channels H to 2H - 1.
    """

    def __init__(self, key: RandomStreamKey, width: int, outliers: int) -> None:
        super().__init__(len(key.samples), width)
        self._key, self._outliers = key, outliers
        self._digit_bytes = -(-width // _DIGITS_PER_BYTE)
        self._place_values = 3 ** torch.arange(_DIGITS_PER_BYTE, device=key.samples.device)

    def size(self, direction: Direction) -> int:
        return sum(self._sizes())

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        channels = values.abs().topk(self._outliers).indices
        outliers = values.gather(1, channels).bfloat16()
        rotated = _hartley(values.scatter(1, channels, 0) * self._signs(direction))
        # Dividing by the largest value keeps the squares of tiny gradients from underflowing.
        largest = rotated.abs().amax(1, keepdim=True)
        rotated = (rotated / largest).nan_to_num_()
        mean_square = rotated.square().mean(1, keepdim=True)
        levels = rotated.sign() * (rotated.abs() > _ZERO_THRESHOLD * mean_square.sqrt())
        # A NaN or an infinity is not hidden: it arrives as an outlier, or through `largest`.
        scales = largest * (mean_square / (rotated * levels).mean(1, keepdim=True)).nan_to_num_()
        digits = padded(levels + 1, 1, self._digit_bytes * _DIGITS_PER_BYTE)
        packed = (digits.unflatten(1, (self._digit_bytes, -1)) * self._place_values).sum(2)
        return as_bytes(scales, outliers, channels.short(), packed.to(torch.uint8))

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        scales, outliers, channels, packed = (
            part.view(dtype).view(self.rows, -1)
            for part, dtype in zip(
                payload.split(self._sizes()),
                (torch.float32, torch.bfloat16, torch.int16, torch.uint8),
                strict=True,
            )
        )
        digits = packed[:, :, None] // self._place_values.to(torch.uint8) % 3
        levels = digits.flatten(1)[:, : self.width].float() - 1
        values = _hartley(levels * scales) * self._signs(direction)
        return values.scatter_(1, channels.long(), outliers.float())

    def _sizes(self) -> list[int]:
        """Return the payload's bytes of scales, outliers, their channels, and packed digits."""
        bytes_per_token = 4, 2 * self._outliers, 2 * self._outliers, self._digit_bytes
        return [self.rows * size for size in bytes_per_token]

    def _signs(self, direction: Direction) -> Tensor:
        randoms = self._key.random_ints_for_direction(direction, self.width)
        return torch.where(randoms < RANDOM_RANGE // 2, -1.0, 1.0)


def _hartley(values: Tensor) -> Tensor:
    """Apply the Hartley transform to each row. It is orthogonal, and is its own inverse."""
    spectrum = torch.fft.fft(values, norm="ortho")
    return spectrum.real - spectrum.imag
