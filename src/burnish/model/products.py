"""Faster float32 matrix products on x86 processors, for passes that need no gradient.

With few rows, as in decoding, the default library spends most of a product on rearranging the
weight. oneDNN can keep a weight rearranged. The choice follows from the hardware alone, not from
a timing: it changes the last bits of a result, and a resumed run must get the same ones.
"""

from collections.abc import Callable
from functools import cache

import torch
from torch import Tensor, nn

_TYPICAL_ROWS = 16


@cache
def _has_onednn() -> bool:
    x86 = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
    return x86 and torch.backends.mkldnn.is_available()


def suits(weight: Tensor) -> bool:
    plain_float32 = weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return weight.is_cpu and plain_float32 and not torch.is_grad_enabled() and _has_onednn()


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if suits(weight):
        return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
    return nn.functional.linear(x, weight, bias)


def rearranged(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    """`linear`, from a copy of the weight as it is now. Needs `suits(weight)`."""
    copy = torch.ops.mkldnn._reorder_linear_weight(weight, _TYPICAL_ROWS)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, copy, bias, "none", [], "")
