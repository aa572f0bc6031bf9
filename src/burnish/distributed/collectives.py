"""A line of ranks, and the collectives along it, through which gradients flow.

The backward pass of each is its exact adjoint. So the ranks together differentiate the sum of all
their losses, and a weight that several ranks hold has the sum of their gradients. Nothing needs to
know which activations are the same on every rank.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_Map = Callable[[Tensor], Tensor]


def chunk(length: int, parts: int, index: int) -> slice:
    """As `torch.chunk`, FSDP2 and DTensor cut: the last parts may be shorter, or empty."""
    each = -(-length // parts)
    return slice(min(length, each * index), min(length, each * (index + 1)))


def padded(x: Tensor, dim: int, length: int) -> Tensor:
    """With zeros at the end of `dim`."""
    shape = list(x.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([x, x.new_zeros(shape)], dim) if shape[dim] else x


@dataclass(frozen=True)
class ParallelAxis:
    """The default is this process alone."""

    group: dist.ProcessGroup | None = None
    size: int = 1
    index: int = 0

    def chunk(self, length: int) -> slice:
        return chunk(length, self.size, self.index)

    def own(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part, padded so that all parts are equal."""
        each, own = -(-x.shape[dim] // self.size), self.chunk(x.shape[dim])
        return padded(x.narrow(dim, own.start, own.stop - own.start), dim, each)

    def sum(self, x: Tensor) -> Tensor:
        return self._apply(x, self._sum, self._sum)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """Every rank's `x`, joined along `dim`."""
        return self._apply(x, partial(self._gather, dim), partial(self._sum_own, dim))

    def sum_own(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part of the sum."""
        return self._apply(x, partial(self._sum_own, dim), partial(self._gather, dim))

    def exchange(
        self, x: Tensor, sending: Sequence[int] | None = None, arriving: Sequence[int] | None = None
    ) -> Tensor:
        """All-to-all: so many rows go to each rank and come from each, or else equal parts."""
        there = partial(self._exchange, sending, arriving)
        return self._apply(x, there, partial(self._exchange, arriving, sending))

    def everyone(self, value: Any) -> list[Any]:
        """Each rank's `value`."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def _apply(self, x: Tensor, forward: _Map, adjoint: _Map) -> Tensor:
        return x if self.size == 1 else _Linear.apply(x, forward, adjoint)

    def _sum(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _gather(self, dim: int, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape).unbind()
        dist.all_gather(list(parts), x.contiguous(), self.group)
        return torch.cat(parts, dim)

    def _sum_own(self, dim: int, x: Tensor) -> Tensor:
        return self._exchange(None, None, torch.stack(x.chunk(self.size, dim))).sum(0)

    def _exchange(
        self, sending: Sequence[int] | None, arriving: Sequence[int] | None, x: Tensor
    ) -> Tensor:
        result = x.new_empty(len(x) if arriving is None else sum(arriving), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), arriving, sending, self.group)
        return result


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, adjoint: _Map) -> Tensor:
        ctx.adjoint = adjoint
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None
