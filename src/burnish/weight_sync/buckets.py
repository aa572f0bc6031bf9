"""Streaming many tensors through one fixed-size buffer (a bucket), and checksums for them."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor


def make_bucket(values: int, megabytes: int, device: torch.device) -> Tensor:
    """Allocate a float32 bucket of `megabytes`, or less if the stream has fewer `values`."""
    return torch.empty(min(values, megabytes * 2**18), device=device)


def send_in_buckets(
    tensors: Iterable[Tensor], bucket: Tensor, send: Callable[[Tensor], None]
) -> None:
    """Flatten `tensors` into the bucket. Call `send` whenever it is full, and on the remainder."""
    filled = 0
    for tensor in tensors:
        rest = tensor.flatten()
        while count := min(len(rest), len(bucket) - filled):
            bucket[filled : filled + count] = rest[:count]
            rest, filled = rest[count:], filled + count
            if filled == len(bucket):
                send(bucket)
                filled = 0
    if filled:
        send(bucket[:filled])


@torch.no_grad()
def receive_in_buckets(
    tensors: Iterable[Tensor], values: int, bucket: Tensor, receive: Callable[[Tensor], None]
) -> None:
    """Overwrite `tensors`, which have `values` elements in all, with a `send_in_buckets` stream.

    `receive` fills the part of the bucket that it is given. Each tensor is complete before the next
    is taken from `tensors`.
    """
    unread, remaining = bucket[:0], values
    for tensor in tensors:
        rest = tensor.view(-1)
        while len(rest):
            if not len(unread):
                unread = bucket[:remaining]
                receive(unread)
                remaining -= len(unread)
            count = min(len(rest), len(unread))
            rest[:count] = unread[:count]
            rest, unread = rest[count:], unread[count:]


def checksum(tensor: Tensor) -> Tensor:
    """Sum a float32 tensor's bits as integers, which gives the same result on any device."""
    rows = tensor.detach().view(torch.int32).sum(-1, dtype=torch.int32).flatten()
    return (rows * torch.arange(1, len(rows) + 1, device=rows.device)).sum()
