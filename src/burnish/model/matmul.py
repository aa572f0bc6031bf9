"""Faster float32 matrix products on x86 processors, for passes that need no gradient.

With few rows, as in decoding, the default library spends most of a product on rearranging the
weight. oneDNN can keep a weight rearranged. The choice follows from the hardware alone, not from
a timing: it changes the last bits of a result, and a resumed run must get the same ones.
"""

from functools import cache
from typing import Protocol

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


class PackedMatmul(Protocol):
    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        """x W' + bias, for one weight and bias. If given, the contiguous `out` holds the result."""


@cache
def _has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def _suits(weight: Tensor) -> bool:
    plain_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return weight.is_cpu and plain_float32 and not torch.is_grad_enabled() and _has_onednn()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor | None = None) -> Tensor:
    """With `out`, which takes the result, x is a matrix."""
    if out is not None and not torch.is_autocast_enabled(x.device.type):
        torch.mm(x, weight.T, out=out)
        return out if bias is None else out.add_(bias)
    if _suits(weight):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    y = nn.functional.linear(x, weight, bias)
    return y if out is None else out.copy_(y)


def rearranged(weight: Tensor, bias: Tensor | None) -> PackedMatmul:
    """`linear`, from a copy of the weight as it is now where that is faster."""
    if _suits(weight):
        weight = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)

    def product(x: Tensor, out: Tensor | None = None) -> Tensor:
        y = linear(x, weight, bias)
        return y if out is None else out.copy_(y)

    return product
