"""The fused log-prob head: one Triton kernel computes log-prob and entropy from the logits.

The matmul outputs float32, because bfloat16 would round a logit near 20 to a multiple of 1/8.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from burnish.kernels.gpu.attention import MASKED, softcap
from burnish.model.device import current_compute_dtype
from burnish.model.head import HeadLookup, LogProbHead
from burnish.types import Distribution, Scores

_BLOCK = 4096


@dataclass(frozen=True)
class FusedHead(LogProbHead):
    """A `LogProbHead` in Triton. It requires a head with a weight.

    With top-k or top-p, `score` uses plain PyTorch for all but the matmul.
    """

    def multiply(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        assert self.weight is not None
        dtype = current_compute_dtype(features.device)
        product = _product(features.to(dtype), self.weight.to(dtype).T, self.bias)
        return product if out is None else out.copy_(product)

    def score(
        self,
        features: Tensor,
        targets: Tensor,
        distribution: Distribution,
        chunk: int | None = None,
        head_lookup: HeadLookup | None = None,
    ) -> Scores:
        if distribution.top_k is not None or distribution.top_p < 1:
            return super().score(features, targets, distribution, chunk, head_lookup)
        temperature = distribution.temperature or 1
        return Scores(*self.score_with_lse(features, targets, temperature, chunk)[:2])

    def score_with_lse(
        self, features: Tensor, targets: Tensor, temperature: float, chunk: int | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        assert self.weight is not None
        constants = {
            "SCALE": self.scale,
            "CAP": self.softcap,
            "VOCABULARY": len(self.weight),
            "BLOCK": min(_BLOCK, triton.next_power_of_2(len(self.weight))),
            "num_warps": 8,
        }
        plan = (self.chunks(features, chunk), 1 / temperature, constants)
        return _TritonScore.apply(features, self.weight, self.bias, targets, plan)


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """Return left @ right + bias in float32, from two matrices of the same dtype."""
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cpu or left.dtype == torch.float32:  # On a CPU, `mm` has no `out_dtype`.
            product = left.float() @ right.float()
        else:
            product = torch.mm(left, right, out_dtype=torch.float32)
    return product if bias is None else product.add_(bias)


class _TritonScore(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, features: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, plan: Any
    ) -> tuple[Tensor, Tensor, Tensor]:
        chunks, inv_temp, constants = ctx.plan = plan
        dtype = current_compute_dtype(features.device)
        features, weight = features.to(dtype), weight.to(dtype)
        results = [targets.new_empty(len(targets), dtype=torch.float32) for _ in range(3)]
        for rows in chunks:
            products = _product(features[rows], weight.T, bias)
            in_chunk = (x[rows] for x in (targets, *results))
            _forward[len(products),](products, *in_chunk, inv_temp, **constants)
        logprob, entropy, lse = results
        ctx.save_for_backward(features, weight, bias, targets, entropy, lse)
        return logprob, entropy, lse

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        features, weight, bias, *by_row = ctx.saved_tensors
        by_row += [grad.contiguous() for grad in grads]
        chunks, inv_temp, constants = ctx.plan
        grad_features = torch.empty_like(features, dtype=torch.float32)
        grad_weight, grad_bias = (
            torch.zeros_like(x, dtype=torch.float32) if needed else None
            for x, needed in zip((weight, bias), ctx.needs_input_grad[1:3], strict=True)
        )
        for rows in chunks:
            products = _product(features[rows], weight.T, bias)
            grad = torch.empty_like(products, dtype=weight.dtype)
            in_chunk = (x[rows] for x in by_row)
            _backward[len(grad),](products, grad, *in_chunk, inv_temp, **constants)
            grad_features[rows] = _product(grad, weight)
            if grad_weight is not None:
                grad_weight += _product(grad.T, features[rows])
            if grad_bias is not None:
                grad_bias += grad.sum(0, dtype=torch.float32)
        return grad_features, grad_weight, grad_bias, None, None


# fmt: off
@triton.jit
def _forward(
    products, targets, logprob, entropy, lse, inv_temp,
    SCALE: tl.constexpr, CAP: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):
    """Compute one row's log-prob, entropy and log-sum-exp with an online softmax.

    With z the logits, peak their maximum and w = exp(z - peak),
    entropy = log(sum w) - sum w (z - peak) / sum w.
    """
    row = tl.program_id(0)
    products += row.to(tl.int64) * VOCABULARY
    picked = softcap(tl.load(products + tl.load(targets + row)) * SCALE, CAP) * inv_temp
    peak, total, moment = picked, tl.zeros((), tl.float32), tl.zeros((), tl.float32)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        z = softcap(tl.load(products + tokens, tokens < VOCABULARY, other=0.0) * SCALE, CAP)
        z = tl.where(tokens < VOCABULARY, z * inv_temp, MASKED)
        new_peak = tl.maximum(peak, tl.max(z, 0))
        w, rescale = tl.exp(z - new_peak), tl.exp(peak - new_peak)
        moment = rescale * (moment + total * (peak - new_peak)) + tl.sum(w * (z - new_peak), 0)
        peak, total = new_peak, rescale * total + tl.sum(w, 0)
    tl.store(logprob + row, picked - peak - tl.log(total))
    tl.store(entropy + row, tl.log(total) - moment / total)
    tl.store(lse + row, peak + tl.log(total))


@triton.jit
def _backward(
    products, grad, targets, entropy, lse, grad_logprob, grad_entropy, grad_lse, inv_temp,
    SCALE: tl.constexpr, CAP: tl.constexpr, VOCABULARY: tl.constexpr, BLOCK: tl.constexpr,
):
    """Write one row's gradient with respect to `products`, the output of the matmul.

    With z the logits, d logprob / dz = onehot - p, d entropy / dz = -p (log p + entropy), and
    d lse / dz = p.
    """
    row = tl.program_id(0)
    start = row.to(tl.int64) * VOCABULARY
    target, row_lse = tl.load(targets + row), tl.load(lse + row)
    row_entropy = tl.load(entropy + row)
    dlogprob, dentropy = tl.load(grad_logprob + row), tl.load(grad_entropy + row)
    dlse = tl.load(grad_lse + row)
    for first in range(0, VOCABULARY, BLOCK):
        tokens = first + tl.arange(0, BLOCK)
        z = softcap(tl.load(products + start + tokens, tokens < VOCABULARY, other=0.0) * SCALE, CAP)
        logp = tl.where(tokens < VOCABULARY, z * inv_temp - row_lse, 0.0)
        dz = tl.where(tokens == target, dlogprob, 0.0)
        dz -= tl.exp(logp) * (dlogprob - dlse + dentropy * (logp + row_entropy))
        dz *= inv_temp * SCALE
        if CAP is not None:
            dz *= 1 - z * z / (CAP * CAP)
        tl.store(grad + start + tokens, dz.to(grad.dtype.element_ty), tokens < VOCABULARY)
# fmt: on
