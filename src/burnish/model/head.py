"""Log-probs and entropies from the last hidden states, a few rows of logits at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from burnish.model import matmul
from burnish.model.distribution import make_policy_
from burnish.types import Distribution, Scores

LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}
"""A chunk is one matrix product."""
_LOGITS_PER_BLOCK = {"cpu": 2**19, "cuda": 2**27}
"""A block goes through the softmax's many passes, so on a CPU it stays in the cache."""

Recall = Callable[[slice, Tensor, Tensor], Tensor]
"""Stands in for `LogProbHead.multiply`. It first takes the place of the features among all the
rows."""


@dataclass(frozen=True)
class LogProbHead:
    """logits = softcap * tanh(z / softcap), or z with no cap; z = scale * (features W' + bias).

    With no weight, the features are the logits: the model has a head of some other form.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    product: Callable[[Tensor], Tensor] | None = None
    """For decoding: a faster way to features W' + bias."""

    def cast(self, dtype: torch.dtype) -> Self:
        """For decoding, until the weights next change."""
        return self if self.weight is None else replace(self, weight=self.weight.to(dtype))

    def multiply(self, features: Tensor, out: Tensor | None = None) -> Tensor:
        """features W' + bias in float32, in `out` or else in a new tensor."""
        if self.weight is None:
            return features.to(torch.float32, copy=True) if out is None else out.copy_(features)
        return matmul.linear(features, self.weight, self.bias, out).float()

    def finish_(self, product: Tensor) -> Tensor:
        """From what `multiply` gives to the logits, in place."""
        if self.scale != 1:
            product *= self.scale
        if self.softcap is not None:
            product.div_(self.softcap).tanh_().mul_(self.softcap)
        return product

    def logits(self, features: Tensor) -> Tensor:
        """A new float32 tensor [n, vocabulary], from features [n, hidden]."""
        return self.finish_((self.product or self.multiply)(features))

    def score(
        self,
        features: Tensor,
        targets: Tensor,
        distribution: Distribution,
        chunk: int | None = None,
        recall: Recall | None = None,
    ) -> Scores:
        """Each target's log-prob and each row's entropy, both differentiable.

        Logits exist for `chunk` rows at a time, and are made again in the backward pass.
        """
        plan = _Plan(self, distribution, self.chunks(features, chunk), recall)
        return Scores(*_Score.apply(features, self.weight, self.bias, targets, plan))

    def vocabulary(self, features: Tensor) -> int:
        return features.shape[1] if self.weight is None else len(self.weight)

    def chunks(self, features: Tensor, size: int | None) -> list[slice]:
        most = LOGITS_PER_CHUNK[features.device.type] // self.vocabulary(features)
        return _cut(slice(0, len(features)), size or most)


def _cut(rows: slice, size: int) -> list[slice]:
    size = max(1, size)
    return [slice(n, min(n + size, rows.stop)) for n in range(rows.start, rows.stop, size)]


class _Plan(NamedTuple):
    head: LogProbHead
    distribution: Distribution
    chunks: list[slice]
    recall: Recall | None

    def multiplied(self, features: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each chunk with its product, all in one buffer: glibc would seldom reuse a freed one."""
        shape = (self.chunks[0].stop, self.head.vocabulary(features))
        buffer = features.new_empty(shape, dtype=torch.float32)
        for rows in self.chunks:
            given = (features[rows], buffer[: rows.stop - rows.start])
            yield rows, self.recall(rows, *given) if self.recall else self.head.multiply(*given)

    def blocks(self, chunk: slice, product: Tensor) -> Iterator[tuple[slice, Tensor]]:
        """Each block of a chunk with its logits, which lie in `product`."""
        size = max(1, _LOGITS_PER_BLOCK[product.device.type] // product.shape[1])
        return zip(_cut(chunk, size), map(self.head.finish_, product.split(size)), strict=True)


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        targets: Tensor,
        plan: _Plan,
    ) -> tuple[Tensor, Tensor]:
        logprob, entropy = (targets.new_empty(len(targets), dtype=torch.float32) for _ in range(2))
        for chunk, product in plan.multiplied(features):
            for rows, logits in plan.blocks(chunk, product):
                policy = make_policy_(logits, plan.distribution, targets[rows])
                logprob[rows] = policy.logprobs.gather(1, targets[rows, None])[:, 0]
                entropy[rows] = -policy.logprobs.mul_(policy.probs).sum(-1)
        device = features.device.type
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.plan = plan
        ctx.save_for_backward(features, targets, entropy)
        ctx.set_materialize_grads(False)
        return logprob, entropy

    @staticmethod
    def backward(
        ctx: Any, of_logprob: Tensor | None, of_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        features, targets, entropy = ctx.saved_tensors
        plan, head = ctx.plan, ctx.plan.head
        if of_logprob is None:
            of_logprob = torch.zeros_like(entropy)
        of_features = torch.empty_like(features)
        of_weight = torch.zeros_like(head.weight) if ctx.needs_input_grad[1] else None
        of_bias = torch.zeros_like(head.bias) if ctx.needs_input_grad[2] else None
        with torch.autocast(*ctx.autocast):
            for chunk, grad in plan.multiplied(features):
                for rows, logits in plan.blocks(chunk, grad):
                    pushes = (of_logprob[rows], None if of_entropy is None else of_entropy[rows])
                    _to_gradient_(logits, plan, targets[rows], entropy[rows], *pushes)
                of_features[chunk] = grad if head.weight is None else grad @ head.weight
                if of_weight is not None:
                    _add_product(of_weight, grad.T, features[chunk])
                if of_bias is not None:
                    of_bias += grad.sum(0)
        return of_features, of_weight, of_bias, None, None


def _to_gradient_(
    logits: Tensor,
    plan: _Plan,
    targets: Tensor,
    entropy: Tensor,
    of_logprob: Tensor,
    of_entropy: Tensor | None,
) -> None:
    """Overwrite `logits` with the gradient at the head's product.

    At the logits after temperature, d logprob = onehot - p and d entropy = -p (log p + entropy).
    """
    cap, slope = plan.head.softcap, plan.head.scale / (plan.distribution.temperature or 1)
    cap_slope = None if cap is None else 1 - (logits / cap).square()
    policy = make_policy_(logits, plan.distribution, targets)
    push = slope * of_logprob[:, None]
    if of_entropy is None:
        torch.mul(policy.probs, -push, out=logits)
    else:
        spread = policy.logprobs.add_(entropy[:, None]).mul_(-slope * of_entropy[:, None])
        torch.mul(policy.probs, spread.sub_(push), out=logits)
    logits.scatter_add_(1, targets[:, None], push)
    if cap_slope is not None:
        logits *= cap_slope


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if torch.is_autocast_enabled(total.device.type):
        total += left @ right
    else:
        total.addmm_(left, right)
