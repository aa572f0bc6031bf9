"""The learner's matmuls, for the CPUs on which PyTorch's default choice of kernel is slow.

As in `matmul.py`, the choice depends only on the hardware, so that a resumed run repeats it.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from burnish.model import matmul
from burnish.model.device import current_compute_dtype

_HAS_ONEDNN = torch.backends.mkldnn.is_available()
_CPU_HAS_MATMUL = {
    torch.bfloat16: _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_bf16_supported(),
    torch.float16: _HAS_ONEDNN and torch.ops.mkldnn._is_mkldnn_fp16_supported(),
}


@cache
def prefers_onednn() -> bool:
    """Return whether oneDNN multiplies float32 faster than MKL, PyTorch's default, on this CPU.

    On an AMD CPU with AVX-512, it is about twice as fast.
    """
    features = torch.cpu.get_capabilities()
    return bool(features.get("sse4a") and features.get("avx512_f"))  # Only AMD has SSE4a.


def lacks_16_bit_matmul(x: Tensor) -> bool:
    """Return whether `x` has a 16-bit dtype that oneDNN cannot multiply on its CPU, as on AVX2."""
    return x.is_cpu and not _CPU_HAS_MATMUL.get(x.dtype, True)


def multiply(left: Tensor, right: Tensor) -> Tensor:
    """Return the matrix product left @ right, in the dtype of `left`. It is not differentiable."""
    right = right.to(left.dtype)
    if lacks_16_bit_matmul(left):
        with torch.autocast("cpu", enabled=False):  # PyTorch's emulation is up to 40 times slower.
            return (left.float() @ right.float()).to(left.dtype)
    if matmul.can_use_onednn(right) and prefers_onednn() and left.numel():
        return matmul.linear(left, right.contiguous().T, None)
    return left @ right


def apply_linear(layer: nn.Linear, compute_output: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Run a linear layer on `x`, with `compute_output` in place of its forward matmul.

    That function gets `x` as [rows, features], in the compute dtype. The gradients are the usual
    ones, computed by `multiply`.
    """
    rows = x.reshape(-1, x.shape[-1]).to(current_compute_dtype(x.device))
    y = _Linear.apply(rows, layer.weight, layer.bias, compute_output)
    return y.view(*x.shape[:-1], y.shape[-1])


def onednn_forwards(module: nn.Module) -> dict[nn.Module, Callable[[Tensor], Tensor]]:
    """Return a differentiable float32 `forward` on oneDNN for each linear layer in `module`.

    A layer whose `forward` is already replaced, as by the activation cache, is left out.
    """

    def forward(layer: nn.Linear, x: Tensor) -> Tensor:
        return apply_linear(layer, partial(matmul.linear, weight=layer.weight, bias=layer.bias), x)

    layers = (x for x in module.modules() if type(x) is nn.Linear and "forward" not in vars(x))
    return {layer: partial(forward, layer) for layer in layers}


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, compute_output: Any
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return compute_output(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, _ = ctx.needs_input_grad
        grad_x = multiply(grad, weight) if needs_x else None
        grad_weight = multiply(grad.T, x) if needs_weight else None
        return grad_x, grad_weight, grad.sum(0) if needs_bias else None, None
