"""Log-probs and entropies from the last hidden states, a few rows of logits at a time."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from burnish.model import products
from burnish.model.distribution import make_policy_
from burnish.types import Distribution, Scores

_LOGITS_PER_CHUNK = {"cpu": 2**24, "cuda": 2**27}

Recall = Callable[[slice, Tensor], Tensor]
"""From a chunk's place among the rows, and its features, to features W' + bias."""


@dataclass(frozen=True)
class Head:
    """logits = softcap * tanh(z / softcap), or z with no cap; z = scale * (features W' + bias).

    With no weight, the features are the logits: the model has a head of some other form.
    """

    weight: Tensor | None = None
    bias: Tensor | None = None
    scale: float = 1.0
    softcap: float | None = None
    product: Callable[[Tensor], Tensor] | None = None
    """A faster way to features W' + bias."""

    def cast(self, dtype: torch.dtype) -> Self:
        """For decoding, until the weights next change."""
        return self if self.weight is None else replace(self, weight=self.weight.to(dtype))

    def multiply(self, features: Tensor) -> Tensor:
        assert self.weight is not None
        return products.linear(features, self.weight, self.bias)

    def logits(self, features: Tensor) -> Tensor:
        """A new float32 tensor [n, vocabulary], from features [n, hidden]."""
        if self.weight is None:
            return features.to(torch.float32, copy=True)
        logits = (self.product or self.multiply)(features).float()
        if self.scale != 1:
            logits *= self.scale
        if self.softcap is not None:
            logits.div_(self.softcap).tanh_().mul_(self.softcap)
        return logits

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

        def head_for(rows: slice) -> Head:
            return replace(self, product=partial(recall, rows)) if recall else self

        chunks = [(rows, head_for(rows)) for rows in self.chunks(features, chunk)]
        return Scores(
            *_Score.apply(features, self.weight, self.bias, self, targets, distribution, chunks)
        )

    def chunks(self, features: Tensor, size: int | None) -> list[slice]:
        vocabulary = features.shape[1] if self.weight is None else len(self.weight)
        rows = size or max(1, _LOGITS_PER_CHUNK[features.device.type] // vocabulary)
        return [slice(start, start + rows) for start in range(0, len(features), rows)]


class _Score(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        features: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        head: Head,
        targets: Tensor,
        distribution: Distribution,
        chunks: list[tuple[slice, Head]],
    ) -> tuple[Tensor, Tensor]:
        logprob, entropy = (targets.new_empty(len(targets), dtype=torch.float32) for _ in range(2))
        for rows, maker in chunks:
            policy = make_policy_(maker.logits(features[rows]), distribution, targets[rows])
            logprob[rows] = policy.logprobs.gather(1, targets[rows, None])[:, 0]
            entropy[rows] = -policy.logprobs.mul_(policy.probs).sum(-1)
        device = features.device.type
        ctx.autocast = (device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device))
        ctx.plan = head, distribution, chunks
        ctx.save_for_backward(features, targets, entropy)
        ctx.set_materialize_grads(False)
        return logprob, entropy

    @staticmethod
    def backward(
        ctx: Any, grad_logprob: Tensor | None, grad_entropy: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        features, targets, entropy = ctx.saved_tensors
        head, distribution, chunks = ctx.plan
        if grad_logprob is None:
            grad_logprob = torch.zeros_like(entropy)
        grad_features = torch.empty_like(features)
        grad_weight = torch.zeros_like(head.weight) if ctx.needs_input_grad[1] else None
        grad_bias = torch.zeros_like(head.bias) if ctx.needs_input_grad[2] else None
        slope = head.scale / (distribution.temperature or 1)
        for rows, maker in chunks:
            with torch.autocast(*ctx.autocast):
                logits = maker.logits(features[rows])
                cap_slope = None if head.softcap is None else 1 - (logits / head.softcap).square()
                policy = make_policy_(logits, distribution, targets[rows])
                # d logprob / dz = onehot - p, and d entropy / dz = -p (log p + entropy).
                of_logprob = slope * grad_logprob[rows, None]
                if grad_entropy is None:
                    grad = policy.probs.mul_(-of_logprob)
                else:
                    spread = policy.logprobs.add_(entropy[rows, None])
                    spread.mul_(-slope * grad_entropy[rows, None]).sub_(of_logprob)
                    grad = spread.mul_(policy.probs)
                grad.scatter_add_(1, targets[rows, None], of_logprob)
                if cap_slope is not None:
                    grad *= cap_slope
                grad_features[rows] = grad if head.weight is None else grad @ head.weight
                if grad_weight is not None:
                    _add_product(grad_weight, grad.T, features[rows])
                if grad_bias is not None:
                    grad_bias += grad.sum(0)
        return grad_features, grad_weight, grad_bias, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if torch.is_autocast_enabled(total.device.type):
        total += left @ right
    else:
        total.addmm_(left, right)
