"""Faster float32 linear layers on a CPU, for passes that need no gradient.

With few rows, as in decoding, the default library spends most of a matmul on packing the weight
into its blocked layout. On x86, oneDNN can keep a weight prepacked. The choice depends only on the
hardware and never on a timing, because it changes the last bits of the results, and a resumed run
must reproduce them.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, Protocol

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


class PackedMatmul(Protocol):
    """A linear layer's matmul, bound to a prepacked copy of its weight."""

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return x @ weight.T + bias, written to the contiguous `out` if it is given."""


class RowProjection(Protocol):
    """The signature of `project_rows`, which gathers rows and projects them onto a few vectors."""

    def __call__(
        self, x: Tensor, vectors: Tensor, rows: Tensor | None = None, out: Tensor | None = None
    ) -> tuple[Tensor, Tensor]: ...


@cache
def _has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def can_use_onednn(weight: Tensor) -> bool:
    """Return whether `linear` would multiply by `weight` in oneDNN, in the current context."""
    plain_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return weight.is_cpu and plain_float32 and not torch.is_grad_enabled() and _has_onednn()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """Return x @ weight.T + bias. If `out` is given, x must be 2-D and the result goes there."""
    if out is not None and not torch.is_autocast_enabled(x.device.type):
        torch.mm(x, weight.T, out=out)
        return out if bias is None else out.add_(bias)
    if can_use_onednn(weight):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    y = nn.functional.linear(x, weight, bias)
    return y if out is None else out.copy_(y)


def project_rows(
    x: Tensor, vectors: Tensor, rows: Tensor | None = None, out: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """Return y and y @ vectors.T, where y is x, or x[rows] written to `out` if it is given.

    The product is computed in float32.
    """
    y = x if rows is None else torch.index_select(x, 0, rows, out=out)
    with torch.autocast("cpu", enabled=False):
        return y, linear(y.float(), vectors, None)


def prepack(weight: Tensor, bias: Tensor | None) -> PackedMatmul:
    """Return a linear layer's matmul, on a copy of `weight` in oneDNN's layout if supported."""
    if can_use_onednn(weight):
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    elif not isinstance(weight, nn.Parameter):
        weight = weight.clone()  # `unwrap_lora_layers` reuses one buffer for all merged weights.

    def product(x: Tensor, out: Tensor | None = None) -> Tensor:
        y = linear(x, weight, bias)
        return y if out is None else out.copy_(y)

    return product


@contextmanager
def unwrap_lora_layers(module: nn.Module) -> Iterator[Callable[[nn.Linear], Tensor]]:
    """Temporarily replace each LoRA linear layer with its base layer.

    Yields a function that returns a linear layer's weight with its adapter merged. The caller must
    copy that weight and run the layer with the copy, because all calls write to one buffer.
    Allocating a tensor for each layer would fragment glibc's heap, wasting a third of the model's
    size.

    Use this only in float32. In bfloat16, rounding the merged weight would lose a small adapter.
    """
    adapted: list[tuple[nn.Module, str, Any]] = [
        (parent, name, child)
        for parent in module.modules()
        for name, child in parent.named_children()
        if hasattr(child, "lora_A") and type(child.base_layer) is nn.Linear
    ]
    adapters = {layer.base_layer: layer for _, _, layer in adapted}
    largest = max((layer.weight.numel() for layer in adapters), default=0)
    buffer = torch.empty(largest, dtype=torch.float32)

    def merged_weight(layer: nn.Linear) -> Tensor:
        if layer not in adapters:
            return layer.weight
        lora, out = adapters[layer], buffer[: layer.weight.numel()].view_as(layer.weight)
        factors = (lora.lora_B["default"].weight, lora.lora_A["default"].weight)
        return torch.addmm(layer.weight, *factors, alpha=lora.scaling["default"], out=out)

    try:
        for parent, name, layer in adapted:
            setattr(parent, name, layer.base_layer)
        yield merged_weight
    finally:
        for parent, name, layer in adapted:
            setattr(parent, name, layer)
