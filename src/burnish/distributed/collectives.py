"""Differentiable collective operations along one parallel axis.

The backward pass of each collective is its exact adjoint. So the ranks together differentiate the
sum of all their losses, and the gradient of a replicated weight is the sum of the replicas'
gradients. No code needs to track which activations are replicated.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

_Map = Callable[[Tensor], Tensor]
_Counts = Sequence[int] | None


def chunk(length: int, parts: int, index: int) -> slice:
    """Return the slice that chunk `index` covers when `length` items are split into `parts`.

    This matches `torch.chunk`, FSDP2 and DTensor: the last chunks may be shorter, or empty.
    """
    chunk_size = -(-length // parts)
    return slice(min(length, chunk_size * index), min(length, chunk_size * (index + 1)))


def padded(x: Tensor, dim: int, length: int) -> Tensor:
    """Pad `x` with zeros at the end of dimension `dim`, up to `length`."""
    shape = list(x.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([x, x.new_zeros(shape)], dim) if shape[dim] else x


@dataclass(frozen=True)
class ParallelAxis:
    """The process group of one parallel dimension, and this rank's index in it.

    The default has size 1, where every collective returns its input.
    """

    group: dist.ProcessGroup | None = None
    size: int = 1
    index: int = 0

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> "ParallelAxis":
        """Return the axis of a process group. If `group` is None, the axis has size 1."""
        return cls(group, group.size(), group.rank()) if group else cls()

    def chunk(self, length: int) -> slice:
        """Return this rank's slice of `length` items."""
        return chunk(length, self.size, self.index)

    def local_chunk(self, x: Tensor, dim: int) -> Tensor:
        """Take this rank's chunk of `x` along `dim`, zero-padded to the same size on all ranks."""
        chunk_size, own = -(-x.shape[dim] // self.size), self.chunk(x.shape[dim])
        return padded(x.narrow(dim, own.start, own.stop - own.start), dim, chunk_size)

    def sum(self, x: Tensor) -> Tensor:
        """All-reduce: return the sum of every rank's `x`."""
        return self._apply(x, self._all_reduce, self._all_reduce)

    def gather(self, x: Tensor, dim: int) -> Tensor:
        """All-gather: concatenate every rank's `x` along `dim`."""
        return self._apply(x, partial(self._all_gather, dim), partial(self._reduce_scatter, dim))

    def gather_chunks(self, own: Tensor, dim: int, length: int) -> Tensor:
        """All-gather the ranks' chunks into a tensor of size `length` along `dim`.

        `own` is this rank's chunk. The last ranks' chunks may be shorter than the others.
        """
        return self.gather(padded(own, dim, -(-length // self.size)), dim).narrow(dim, 0, length)

    def reduce_scatter(self, x: Tensor, dim: int) -> Tensor:
        """Sum every rank's `x`, and return this rank's chunk of the sum along `dim`."""
        return self._apply(x, partial(self._reduce_scatter, dim), partial(self._all_gather, dim))

    def all_to_all(self, x: Tensor, sent: _Counts = None, received: _Counts = None) -> Tensor:
        """Send rows of `x` to every rank, and concatenate the rows that arrive.

        `sent` and `received` count the rows for each rank. By default they are divided equally.
        """
        forward = partial(self._all_to_all, sent, received)
        return self._apply(x, forward, partial(self._all_to_all, received, sent))

    def gather_objects(self, value: Any) -> list[Any]:
        """Gather a picklable `value` from every rank, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def _apply(self, x: Tensor, forward: _Map, adjoint: _Map) -> Tensor:
        return x if self.size == 1 else _LinearMap.apply(x, forward, adjoint)

    def _all_reduce(self, x: Tensor) -> Tensor:
        total = x.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self.group)
        return total

    def _all_gather(self, dim: int, x: Tensor) -> Tensor:
        parts = x.new_empty(self.size, *x.shape).unbind()
        dist.all_gather(list(parts), x.contiguous(), self.group)
        return torch.cat(parts, dim)

    def _reduce_scatter(self, dim: int, x: Tensor) -> Tensor:
        return self._all_to_all(None, None, torch.stack(x.chunk(self.size, dim))).sum(0)

    def _all_to_all(self, sent: _Counts, received: _Counts, x: Tensor) -> Tensor:
        result = x.new_empty(len(x) if received is None else sum(received), *x.shape[1:])
        dist.all_to_all_single(result, x.contiguous(), received, sent, self.group)
        return result


class _LinearMap(torch.autograd.Function):
    """A linear map whose backward pass applies the given adjoint."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, forward: _Map, adjoint: _Map) -> Tensor:
        ctx.adjoint = adjoint
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return ctx.adjoint(grad), None, None
