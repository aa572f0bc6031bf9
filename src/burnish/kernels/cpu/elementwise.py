"""RMSNorm, SwiGLU and RoPE as autograd functions, on the C kernels of elementwise.h."""

from typing import Any

import torch
from torch import Tensor

from burnish.kernels.cpu.library import address, library

_ROWS_PER_GROUP = 64
"""RMSNorm's backward pass sums the weight's gradient in groups of this many rows."""


def rms_norm(x: Tensor, gain: Tensor, eps: float) -> Tensor:
    """Return gain * x / sqrt(mean(x^2) + eps), with the mean over the last dimension."""
    if gain.shape != x.shape[-1:]:
        raise ValueError(f"a gain of {[*gain.shape]} does not fit an input of {[*x.shape]}")
    return _RmsNorm.apply(x.contiguous(), gain, eps)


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
    return _Rope.apply(x, cos.contiguous(), sin.contiguous())


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gain: Tensor, eps: float) -> Tensor:
        y, scales = torch.empty_like(x), x.new_empty(x.numel() // len(gain))
        sizes = (len(scales), len(gain), torch.get_num_threads())
        library().rms_norm_forward(*map(address, (y, scales, x, gain)), eps, *sizes)
        ctx.save_for_backward(x, gain, scales)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, gain, scales = ctx.saved_tensors
        grad_x = torch.empty_like(x)
        grad_gains = x.new_zeros(-(-len(scales) // _ROWS_PER_GROUP), len(gain))
        tensors = (grad_x, grad_gains, grad.contiguous(), x, gain, scales)
        sizes = (_ROWS_PER_GROUP, len(scales), len(gain), torch.get_num_threads())
        library().rms_norm_backward(*map(address, tensors), *sizes)
        return grad_x, grad_gains.sum(0), None


class _SwiGlu(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        y = torch.empty_like(gate)
        library().swiglu_forward(*map(address, (y, gate, up)), y.numel(), torch.get_num_threads())
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grad_gate, grad_up = torch.empty_like(gate), torch.empty_like(up)
        tensors = (grad_gate, grad_up, grad.contiguous(), gate, up)
        library().swiglu_backward(*map(address, tensors), grad.numel(), torch.get_num_threads())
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
    library().rope(*map(address, (y, x, cos, sin)), transposed, *sizes)
    return y
