"""RMSNorm, SwiGLU and RoPE as autograd functions, on the C kernels of elementwise.h."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.cpu.library import address, addresses, library
from burnish.model.device import current_compute_dtype

_ROWS_PER_GROUP = 64
"""RMSNorm's backward pass sums the weight's gradient in groups of this many rows."""


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return gain * x / sqrt(mean(x^2) + eps), with the mean over the last dimension.

    It computes in float32, and rounds the result to the compute dtype.
    """
    if gain.shape != x.shape[-1:]:
        raise ValueError(f"a gain of {[*gain.shape]} does not fit an input of {[*x.shape]}")
    return _RmsNorm.apply(x.float().contiguous(), gain.float(), eps)


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up."""
    if gate.shape != up.shape:
        raise ValueError(f"a gate of {[*gate.shape]} does not fit an input of {[*up.shape]}")
    return _SwiGlu.apply(gate.contiguous(), up.contiguous())


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate x [batch, tokens, heads, dim]. `cos` and `sin` are constants, [batch, tokens, dim]."""
    batch, tokens, _, dim = x.shape
    if dim % 2 or not cos.shape == sin.shape == (batch, tokens, dim):
        raise ValueError(f"RoPE tables of {[*cos.shape]} do not fit an input of {[*x.shape]}")
    return _Rope.apply(x, cos.float().contiguous(), sin.float().contiguous())


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        dtype = current_compute_dtype(x.device)
        y, scales = torch.empty_like(x, dtype=dtype), x.new_empty(x.numel() // len(gain))
        sizes = (len(scales), len(gain), torch.get_num_threads())
        library(dtype).rms_norm_forward(
            address(y, dtype), *map(address, (scales, x, gain)), eps, *sizes
        )
        ctx.save_for_backward(x, gain, scales)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scales = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_gains = x.new_zeros(-(-len(scales) // _ROWS_PER_GROUP), len(gain))
        grad = grad.contiguous()
        results, inputs = map(address, (grad_x, grad_gains)), map(address, (x, gain, scales))
        sizes = (_ROWS_PER_GROUP, len(scales), len(gain), torch.get_num_threads())
        library(grad.dtype).rms_norm_backward(*results, address(grad, grad.dtype), *inputs, *sizes)
        return grad_x, grad_gains.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = torch.empty_like(gate)
        sizes = (y.numel(), torch.get_num_threads())
        library(y.dtype).swiglu_forward(*addresses(y.dtype, y, gate, up), *sizes)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        tensors = (grad_gate, grad_up, grad.contiguous(), gate, up)
        sizes = (grad.numel(), torch.get_num_threads())
        library(grad.dtype).swiglu_backward(*addresses(grad.dtype, *tensors), *sizes)
        return grad_gate, grad_up


class _Rope(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _rotate(x, cos, sin, transposed=False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _rotate(grad, cos, sin, transposed=True), None, None


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, transposed: bool) -> Tensor:
    x, y = x.contiguous(), x.new_empty(x.shape)
    batch, tokens, heads, dim = x.shape
    sizes = (batch * tokens, heads, dim, torch.get_num_threads())
    library(x.dtype).rope(*addresses(x.dtype, y, x), address(cos), address(sin), transposed, *sizes)
    return y
