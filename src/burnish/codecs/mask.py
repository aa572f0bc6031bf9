"""The `mask` codec: sends a random subset of each token's channels, the same in both directions."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from burnish.codecs.random_stream import RANDOM_RANGE, RandomStreamKey
from burnish.config.codec import CodecConfig
from burnish.distributed.pipeline_transfer import BoundaryCodec, Direction, as_bytes

_EPSILON = 1e-8


@dataclass(frozen=True)
class Mask:
    """The entries of a [rows, width] tensor that are kept."""

    indices: Tensor
    """The indices of the kept entries in the flattened tensor."""
    rows: int
    width: int

    def __len__(self) -> int:
        return len(self.indices)

    def gather(self, values: Tensor) -> Tensor:
        """Return the kept entries of `values` as a flat tensor."""
        return values.flatten()[self.indices]

    def scatter(self, kept: Tensor) -> Tensor:
        """Put the kept entries back into a [rows, width] tensor of zeros."""
        dense = kept.new_zeros(self.rows * self.width)
        return dense.index_copy_(0, self.indices, kept).view(self.rows, self.width)


def top_k_mask(k: int, randoms: Tensor) -> Mask:
    """Keep exactly `k` channels of each token: those with the largest random numbers."""
    rows, width = randoms.shape
    starts = width * torch.arange(rows, device=randoms.device)
    # Sort by channel, since the order from `topk` may differ between the two ends' devices.
    channels = randoms.topk(k, sorted=False).indices.sort().values
    return Mask((starts[:, None] + channels).flatten(), rows, width)


class MaskCodec(BoundaryCodec):
    """Sends only the channels that a random mask m keeps, and rescales them by a gain g.

    Hidden states h arrive as g (m * h), and gradients G as g (m * G). With "rms_match", g restores
    each token's root mean square and is sent forward too.
    """

    def __init__(self, mask: Mask, gain: float | Literal["rms_match"]) -> None:
        super().__init__(mask.rows, mask.width)
        self._mask, self._match_rms = mask, gain == "rms_match"
        self._gain: Tensor | float = 1.0 if gain == "rms_match" else gain

    def size(self, direction: Direction) -> int:
        return 4 * (len(self._mask) + self.rows * (self._match_rms and direction == "forward"))

    def encode(self, values: Tensor, direction: Direction) -> Tensor:
        kept = self._mask.gather(values)
        if not self._match_rms or direction == "backward":
            return as_bytes(kept)
        self._gain = _rms(values) / _rms(self._mask.scatter(kept))
        return as_bytes(kept, self._gain)

    def decode(self, payload: Tensor, direction: Direction) -> Tensor:
        kept, gains = payload.view(torch.float32).tensor_split([len(self._mask)])
        if self._match_rms and direction == "forward":
            self._gain = gains[:, None]
        return self._mask.scatter(kept).mul_(self._gain)


def make_mask_codec(config: CodecConfig, key: RandomStreamKey, width: int) -> MaskCodec:
    """Create the codec that drops random channels of one micro-batch, seeded by `key`."""
    step = key.step // 2 if config.antithetic else key.step
    randoms = key._replace(step=step).random_ints(range(width))
    if config.antithetic and key.step % 2:  # Step 2n + 1 mirrors step 2n.
        randoms = RANDOM_RANGE - 1 - randoms
    p, k = config.p_at(key.layer), config.kept_channels_at(key.layer, width)
    if config.exact_k:
        mask, gain = top_k_mask(k, randoms), width / k
    else:  # Drop each channel independently, with probability p.
        kept = (randoms >= int(p * RANDOM_RANGE)).flatten().nonzero().flatten()
        mask, gain = Mask(kept, *randoms.shape), 1 / (1 - p)
    if config.rescale == "rms_match":
        return MaskCodec(mask, "rms_match")
    return MaskCodec(mask, gain if config.rescale == "constant" else 1.0)


def _rms(values: Tensor) -> Tensor:
    return (values.square().mean(1, keepdim=True) + _EPSILON).sqrt()
