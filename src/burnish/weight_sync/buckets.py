"""Weights as one stream of values, through a buffer of bounded size."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor

Carry = Callable[[Tensor], None]


class TransferReceipt(NamedTuple):
    """What one end of a stream has had."""

    size: int
    """In bytes."""
    checksums: dict[str, int]


def make_bucket(values: int, megabytes: int, device: torch.device) -> Tensor:
    """For a stream of so many float32 `values`."""
    return torch.empty(min(values, megabytes * 2**18), device=device)


def pour(tensors: Iterable[Tensor], bucket: Tensor, carry: Carry) -> None:
    """`carry` gets the bucket each time that it is full, and then what is left."""
    filled = 0
    for tensor in tensors:
        rest = tensor.flatten()
        while count := min(len(rest), len(bucket) - filled):
            bucket[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], filled + count
            if filled == len(bucket):
                carry(bucket)
                filled = 0
    if filled:
        carry(bucket[:filled])


@torch.no_grad()
def collect(tensors: Iterable[Tensor], due: int, bucket: Tensor, carry: Carry) -> None:
    """The other end of `pour`: overwrite `tensors`, which have `due` values in all, with what
    `carry` puts in the bucket. Each is whole before the next is asked for."""
    held = bucket[:0]
    for tensor in tensors:
        rest = tensor.view(-1)
        while len(rest):
            if not len(held):
                held = bucket[:due]
                carry(held)
                due -= len(held)
            count = min(len(rest), len(held))
            rest[:count] = held[:count]
            rest, held = rest[count:], held[count:]


def checksum(tensor: Tensor) -> Tensor:
    """Of the bits, in whole numbers, so that it is the same on any device."""
    rows = tensor.detach().view(torch.int32).sum(-1, dtype=torch.int32).flatten()
    return (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()
