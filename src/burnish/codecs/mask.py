"""`mask`: only some channels of each token cross, and the same ones of its gradient cross back."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from burnish.codecs.random_stream import SPAN, RandomStreamKey
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_EPSILON = 1e-8


@dataclass(frozen=True)
class Mask:
    places: Tensor
    """Of the kept values, in the flattened [rows, width]."""
    rows: int
    width: int

    def __len__(self) -> int:
        return len(self.places)

    def take(self, values: Tensor) -> Tensor:
        return values.flatten()[self.places]

    def put(self, kept: Tensor) -> Tensor:
        """[rows, width], with zeros for the rest."""
        whole = kept.new_zeros(self.rows * self.width)
        return whole.index_copy_(0, self.places, kept).view(self.rows, self.width)


def exactly(k: int, draws: Tensor) -> Mask:
    """Each token's k largest draws."""
    rows, width = draws.shape
    starts = width * torch.arange(rows, device=draws.device)
    # In the channels' order: ends on different kinds of device must lay the payload out alike.
    channels = draws.topk(k, sorted=False).indices.sort().values
    return Mask((starts[:, None] + channels).flatten(), rows, width)


def bernoulli(p: float, draws: Tensor) -> Mask:
    return Mask((draws >= int(p * SPAN)).flatten().nonzero().flatten(), *draws.shape)


def antithetic_draws(key: RandomStreamKey, width: int) -> Tensor:
    """Steps 2n and 2n + 1 draw the same numbers, from opposite ends."""
    draws = key._replace(step=key.step // 2).draws(range(width))
    return SPAN - 1 - draws if key.step % 2 else draws


class MaskCodec(BoundaryCodec):
    """Forward: g (m * h). Backward: g (m * G)."""

    def __init__(self, mask: Mask, gain: float | Literal["rms_match"]) -> None:
        super().__init__(mask.rows, mask.width)
        self._mask, self._matched = mask, gain == "rms_match"
        self._gain: Tensor | float = 1.0 if gain == "rms_match" else gain

    def size(self, way: Direction) -> int:
        return 4 * (len(self._mask) + self.rows * (self._matched and way == "forward"))

    def encode(self, values: Tensor, way: Direction) -> Tensor:
        kept = self._mask.take(values)
        if not self._matched or way == "backward":
            return as_bytes(kept)
        self._gain = _rms(values) / _rms(self._mask.put(kept))
        return as_bytes(kept, self._gain)

    def decode(self, payload: Tensor, way: Direction) -> Tensor:
        kept, gains = payload.view(torch.float32).tensor_split([len(self._mask)])
        if self._matched and way == "forward":
            self._gain = gains[:, None]
        return self._mask.put(kept).mul_(self._gain)


def _rms(values: Tensor) -> Tensor:
    return (values.square().mean(1, keepdim=True) + _EPSILON).sqrt()
