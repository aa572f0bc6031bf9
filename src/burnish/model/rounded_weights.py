"""Records the frozen weights that 16-bit storage has rounded, so an export can read them again.

Rounding happens if the dtype in a model's files differs from the dtype that stores its weights.
"""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.config.schema import ModelConfig
from burnish.errors import UserError
from burnish.model import hf_weights, loading

_ATTRIBUTE = "burnish_rounded"


def fits_bfloat16(values: Tensor) -> bool:
    """Return whether bfloat16 holds float32 `values` exactly, without making a copy of them."""
    low_halves = values.flatten().view(torch.int16)[::2]
    return not low_halves.any()


@dataclass
class RoundedWeights:
    """The weights of one model whose values in its files are more precise than those in memory."""

    settings: ModelConfig
    dtype: torch.dtype = torch.bfloat16
    """The dtype in which they are stored."""
    checksums: dict[str, int] = field(default_factory=dict)
    """The checksum of each rounded weight's original float32 values, by the weight's name in the
    model without an adapter."""

    def record(self, name: str, values: Tensor) -> None:
        """Record a weight's checksum before it is cast, if the cast may round its values."""
        # Float16 rounds the smallest values of nearly any matrix.
        if self.dtype == torch.float16 or not fits_bfloat16(values):
            self.checksums[name] = _checksum(values)

    def attach(self, module: PreTrainedModel) -> None:
        """Store this record on `module`, where `find_rounded_weights` finds it."""
        setattr(module, _ATTRIBUTE, self)

    def read_again(self, visit: Callable[[str, Tensor], None]) -> None:
        """Call `visit` with the name and the original values of each rounded weight.

        The model's files are read one weight at a time. Raises `UserError` if the files have
        changed.
        """
        unread = dict(self.checksums)

        def read(name: str, weight: nn.Parameter) -> None:
            if not hf_weights.is_loaded(weight):
                return
            if name in unread and _checksum(weight.data) == unread[name]:
                del unread[name]
                visit(name, weight.data)
            weight.data = weight.new_zeros(()).expand(weight.shape)  # This frees its memory.

        if unread:
            with hf_weights.watching_parameters(read):
                loading.stream_weights(self.settings)
        if unread:
            raise UserError(
                f"The files of {self.settings.name} have changed during the run, so the adapter "
                "cannot be merged into them. Use `burnish export` with the original model as "
                "--base."
            )


def find_rounded_weights(module: PreTrainedModel) -> RoundedWeights:
    """Return the record of a model's rounded weights. It is empty for a float32 model."""
    return getattr(module, _ATTRIBUTE, None) or RoundedWeights(ModelConfig())


def _checksum(values: Tensor) -> int:
    return zlib.crc32(values.contiguous().numpy().data)
