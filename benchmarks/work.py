"""Count the FLOPs that a job needs, and measure this machine's peak FLOP/s and bandwidth."""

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
    """The sizes of a Llama-style model, as counts of values."""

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
    """The cost of one forward pass that computes each shared prefix only once."""

    tokens: int
    flops: int


def forward_work(shape: Shape, samples: Iterable[tuple[TokenIds, TokenIds]]) -> Work:
    """Count the matrix multiplication FLOPs, attention included, of (prompt, response) pairs."""
    pairs = list(samples)
    tree = build_tree([prompt + response[:-1] for prompt, response in pairs])
    paths = zip(pairs, tree.paths, strict=True)
    scored = {index for (prompt, _), path in paths for index in path[len(prompt) - 1 :]}
    keys_seen = sum(tree.positions) + len(tree.positions)
    products = len(tree.tokens) * shape.layer_weights + len(scored) * shape.head_weights
    return Work(len(tree.tokens), 2 * (products + 2 * keys_seen * shape.query_width))


def time_call(work: Callable[[], object], device: torch.device) -> float:
    """Return the seconds that `work` takes, synchronizing with the GPU before and after."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = now()
    work()
    return now() - started


def matrix_rate(device: torch.device, dtype: torch.dtype) -> float:
    """Measure the FLOP/s of a large square matrix multiplication, as the median of 15 runs."""
    side = 8192 if device.type == "cuda" else 2048
    left, right, out = torch.randn(3, side, side, device=device, dtype=dtype)
    times = [time_call(lambda: torch.mm(left, right, out=out), device) for _ in range(16)]
    return 2 * side**3 / statistics.median(times[1:])


def memory_rate(device: torch.device) -> float:
    """Measure memory bandwidth in bytes/s by summing a large tensor, as the median of 15 runs."""
    values = torch.ones(2**30 if device.type == "cuda" else 2**26, device=device)
    return values.nbytes / statistics.median([time_call(values.sum, device) for _ in range(16)][1:])
