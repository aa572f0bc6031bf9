"""Layers whose frozen weight is stored in fewer than 32 bits: in 16 bits, or in NF4 for QLoRA.

`model/frozen.py` turns stock layers into these in place, so names and tied weights are kept.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model import training_matmul
from burnish.model.device import current_compute_dtype

NF4_BLOCK = 64
"""The number of 4-bit values that share one float32 scale."""
_VALUES_PER_SLICE = 2**21
"""A CPU dequantizes an NF4 weight in slices of about this many values. Whole matrices would
fragment the heap, and a run does not return freed memory to the system."""


class FrozenLayer(nn.Module):
    """A layer whose parameter `weight` is frozen, and stored in a compact format."""

    fingerprint_bytes: bytes
    """A few of the weight's values from before its conversion, for the model's fingerprint."""

    @property
    def stored(self) -> Tensor:
        """The parameter, in its compact format."""
        weight = self._parameters["weight"]
        assert weight is not None
        return weight

    def weight_as(self, dtype: torch.dtype) -> Tensor:
        """Return the weight matrix in `dtype`. It is a new tensor unless it is stored that way."""
        return self.stored.to(dtype)


class Bfloat16Embedding(FrozenLayer, nn.Embedding):
    """An embedding in bfloat16. It returns float32, which is the residual stream's dtype."""

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input).float()


class _FrozenLinear(FrozenLayer, nn.Linear):
    """A linear layer with a compactly stored weight, which it converts to the compute dtype.

    Without autocast, as in the start-up checks, it computes in float32.
    """

    hides_values = False

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A float32 copy of the weight, for model code that reads it directly."""
        if self.hides_values:
            zero = self.stored.new_zeros((), dtype=torch.float32)
            return zero.expand(self.out_features, self.in_features)
        return self.weight_as(torch.float32)

    def weight_slices(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        """Yield the weight in parts. Each is a slice of row indices, and those rows in `dtype`."""
        yield slice(None), self.weight_as(dtype)

    def forward(self, input: Tensor) -> Tensor:
        dtype = current_compute_dtype(input.device)
        if self.stored.dtype == dtype and not training_matmul.lacks_16_bit_matmul(self.stored):
            return nn.functional.linear(input, self.stored, self.bias)
        return _ConvertedLinear.apply(input.to(dtype), self)


class HalfLinear(_FrozenLinear):
    """A frozen linear layer whose weight is stored in 16 bits.

    Under autocast, its output is the same as if the weight were stored in float32.
    """


class Nf4Linear(_FrozenLinear):
    """A linear layer in 4-bit NormalFloat (Dettmers et al. 2023), dequantized for each matmul.

    It does not use bitsandbytes' `Linear4bit`, which has other kernels for inference. This way, the
    sampler and the learner multiply by the same matrix.
    """

    scales: nn.Parameter

    def weight_as(self, dtype: torch.dtype) -> Tensor:
        return self._dequantize(0, self.out_features, dtype)

    def weight_slices(self, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
        # A slice has a multiple of `NF4_BLOCK` rows, so that it starts where a block does.
        size = NF4_BLOCK * math.ceil(_VALUES_PER_SLICE / (NF4_BLOCK * self.in_features))
        size = size if self.stored.is_cpu else self.out_features
        for start in range(0, self.out_features, size):
            stop = min(start + size, self.out_features)
            yield slice(start, stop), self._dequantize(start, stop, dtype)

    def _dequantize(self, start: int, stop: int, dtype: torch.dtype) -> Tensor:
        """Return the weight's rows from `start` to `stop`."""
        from bitsandbytes.functional import QuantState, dequantize_4bit

        first, end = start * self.in_features, stop * self.in_features
        scales = self.scales[first // NF4_BLOCK : math.ceil(end / NF4_BLOCK)]
        shape = torch.Size((stop - start, self.in_features))
        state = QuantState(scales, shape, blocksize=NF4_BLOCK, quant_type="nf4", dtype=dtype)
        return dequantize_4bit(self.stored[first // 2 : math.ceil(end / 2)], state)


def quantize_nf4(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Return a weight's NF4 values, packed two to a byte, and each block's scale."""
    from bitsandbytes.functional import quantize_4bit

    packed, state = quantize_4bit(weight, blocksize=NF4_BLOCK, quant_type="nf4")
    return packed, state.absmax


def find_frozen_layers(module: nn.Module) -> dict[Tensor, FrozenLayer]:
    """Map each compactly stored weight to its `FrozenLayer`, or to one of them if it is tied."""
    return {layer.stored: layer for layer in module.modules() if isinstance(layer, FrozenLayer)}


@contextmanager
def hiding_values(module: nn.Module) -> Iterator[None]:
    """Make each frozen linear layer's `weight` read as float32 zeros within this context.

    PEFT reads each weight many times, only to give the adapter its dtype and device. The zeros take
    no memory, whereas each normal read makes a float32 copy.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, _FrozenLinear)]
    try:
        for layer in layers:
            layer.hides_values = True
        yield
    finally:
        for layer in layers:
            layer.hides_values = False


class _ConvertedLinear(torch.autograd.Function):
    """A frozen linear layer's matmul, with its weight converted to the input's dtype.

    The backward pass converts the weight again, so that autograd need not save the converted copy.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, layer: _FrozenLinear) -> Tensor:
        ctx.layer = layer
        parts = [
            nn.functional.linear(x, weight, None if layer.bias is None else layer.bias[outputs])
            for outputs, weight in layer.weight_slices(x.dtype)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        rows = grad.reshape(-1, grad.shape[-1])
        parts = (
            training_matmul.multiply(rows[:, outputs], weight)
            for outputs, weight in ctx.layer.weight_slices(grad.dtype)
        )
        grad_x = next(parts)
        for part in parts:
            grad_x = grad_x.float().add_(part)
        return grad_x.to(grad.dtype).view(*grad.shape[:-1], grad_x.shape[-1]), None
