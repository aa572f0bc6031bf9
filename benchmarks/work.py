"""The work that a job needs, and the rates that this machine reaches at best."""

import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Self

import torch

from burnish.model.prefix_tree import build_tree
from burnish.types import TokenIds

STEP_PASSES = 4
"""A step is counted as one forward pass in the rollout, and three in training."""


@dataclass(frozen=True)
class Shape:
    """A model of Llama's form, in numbers of values."""

    layer_weights: int
    head_weights: int
    query_width: int
    """Summed over the layers, as is `cache_width`."""
    cache_width: int

    @classmethod
    def of(cls, config: Any) -> Self:
        layers, hidden = config.num_hidden_layers, config.hidden_size
        query, key = (
            n * config.head_dim for n in (config.num_attention_heads, config.num_key_value_heads)
        )
        one_layer = hidden * (2 * query + 2 * key + 3 * config.intermediate_size)
        return cls(layers * one_layer, config.vocab_size * hidden, layers * query, layers * 2 * key)


@dataclass(frozen=True)
class Work:
    """Of one forward pass in which each distinct token stands once."""

    tokens: int
    flops: int


def forward_work(shape: Shape, samples: Iterable[tuple[TokenIds, TokenIds]]) -> Work:
    """Each sample is a prompt and a response. Only products count, those of attention included."""
    pairs = list(samples)
    tree = build_tree([prompt + response[:-1] for prompt, response in pairs])
    paths = zip(pairs, tree.paths, strict=True)
    scored = {place for (prompt, _), path in paths for place in path[len(prompt) - 1 :]}
    keys_seen = sum(tree.positions) + len(tree.positions)
    products = len(tree.tokens) * shape.layer_weights + len(scored) * shape.head_weights
    return Work(len(tree.tokens), 2 * (products + 2 * keys_seen * shape.query_width))


def seconds(work: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """FLOP/s of a large square product, the median of fifteen."""
    side = 8192 if device.type == "cuda" else 2048
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    times = [seconds(lambda: torch.mm(left, right, out=out), device) for _ in range(16)]
    return 2 * side**3 / statistics.median(times[1:])


def memory_rate(device: torch.device) -> float:
    """Bytes a second that a sum over a large tensor reads, the median of fifteen."""
    values = torch.ones(2**30 if device.type == "cuda" else 2**26, device=device)
    return values.nbytes / statistics.median([seconds(values.sum, device) for _ in range(16)][1:])
