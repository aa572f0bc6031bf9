"""Reuse of rollout activations: linear layers' outputs, saved by the sampler for the learner.

A step's first update runs the weights that sampled, over the tokens that they sampled. Its forward
pass still runs, but each matmul becomes a lookup. `LayerActivations` holds one layer's outputs, and
`Recording` knows which row belongs to which token.

Every cached row y is verified before use (Freivalds' check). For a few random vectors r, it must
satisfy y.r = x.(W'r) + bias.r, where x is the learner's own input. A row that fails is recomputed.
So a sampler error beyond the tolerance never reaches a gradient, and it still shows in the mismatch
metrics.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from burnish.model import hf_internals, matmul
from burnish.model.head import HeadLookup, LogProbHead
from burnish.model.matmul import PackedMatmul
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Metrics

START, ABSENT = -2, -1
"""Special node ids: the parent of a sequence's first token, and a token that is not cached."""
TOLERANCE = 2e-5
"""The largest error that the check accepts, relative to the row's norm."""
_CHECK_VECTORS = 8
"""With this many, a row that is off by ten times the tolerance passes with probability 3e-7."""


@dataclass
class ReuseStats:
    """Counts the scalar multiplications that were requested, and those that were looked up."""

    requested: int = 0
    reused: int = 0

    def metrics(self) -> Metrics:
        return {"reused_products": self.reused / self.requested} if self.requested else {}


class LayerActivations:
    """One linear layer's cached outputs, with one row per token in the order of sampling."""

    def __init__(self, layer: nn.Linear, outputs: Tensor, stats: ReuseStats) -> None:
        self.weight, self.bias, self.filled = layer.weight, layer.bias, 0
        self._outputs = outputs
        self._stats = stats
        self._vectors = _random_vectors(layer.out_features)
        self._projected_weight = torch.empty(_CHECK_VECTORS, layer.in_features)
        self._projected_bias = torch.zeros(_CHECK_VECTORS)

    def reserve(self, rows: range) -> Tensor | None:
        """Return the buffer for `rows`, or None. After a layer misses a pass, it stores no more."""
        if rows.start != self.filled or not rows:
            return None
        self.filled = rows.stop
        return self._outputs[rows.start : rows.stop]

    def lookup(self, rows: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return x W' + bias for x [n, features], from cached `rows` [n] that pass the check."""
        valid = (rows >= 0) & (rows < self.filled)
        self._stats.requested += len(x) * self.weight.numel()
        if len(x) != len(rows) or not valid.any():
            return matmul.linear(x, self.weight, self.bias, out)
        y = torch.index_select(self._outputs, 0, rows * valid, out=out)
        projected = matmul.linear(y, self._vectors, None)
        error = projected - matmul.linear(x, self._projected_weight, self._projected_bias)
        valid &= error.norm(dim=1) < TOLERANCE * projected.norm(dim=1)
        reused = int(valid.sum())
        self._stats.reused += reused * self.weight.numel()
        if reused < len(y):
            y[~valid] = matmul.linear(x[~valid], self.weight, self.bias)
        return y

    @torch.no_grad()
    def project_weights(self) -> None:
        """Project the current weights onto the check's random vectors. Call it before each pass.

        It writes in place, so that it allocates nothing that would outlive the activations.
        """
        torch.mm(self._vectors, self.weight, out=self._projected_weight)
        if self.bias is not None:
            torch.mv(self._vectors, self.bias, out=self._projected_bias)

    def forward(self, rows: Tensor, x: Tensor) -> Tensor:
        """Replace the layer's `forward`: a cache lookup, with the usual backward pass."""
        y = _CachedLinear.apply(x.flatten(0, -2), self.weight, self.bias, self, rows)
        return y.unflatten(0, x.shape[:-1])


@cache
def _random_vectors(width: int) -> Tensor:
    return torch.randn(_CHECK_VECTORS, width, generator=torch.Generator().manual_seed(0))


class _CachedLinear(torch.autograd.Function):
    """A linear layer whose forward pass reads the cache. Its gradients are computed as usual."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        cached: LayerActivations,
        rows: Tensor,
    ) -> Tensor:
        ctx.save_for_backward(x, weight)
        return cached.lookup(rows, x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias, *_ = ctx.needs_input_grad
        return (
            grad @ weight if needs_x else None,
            grad.T @ x if needs_weight else None,
            grad.sum(0) if needs_bias else None,
            None,
            None,
        )


class RecordedPass(NamedTuple):
    """One forward pass of the sampler: its number of tokens, and the cache rows that they get."""

    tokens: int
    rows: range
    """Shorter than `tokens` once the cache is full."""

    def next(self, tokens: int, capacity: int) -> "RecordedPass":
        start = self.rows.stop
        return RecordedPass(tokens, range(start, max(start, min(start + tokens, capacity))))


class Recording:
    """The activations that one sampler session has cached, indexed by token.

    The sampled tokens form a trie. A token's node id is its row in each layer's `LayerActivations`.
    The head has rows of its own, because only some tokens get logits.
    """

    def __init__(self, buffers: Mapping[nn.Linear, Tensor], head: nn.Module, capacity: int) -> None:
        self.stats = ReuseStats()
        self._layers = {
            layer: LayerActivations(layer, buffer, self.stats) for layer, buffer in buffers.items()
        }
        self._head = self._layers.pop(head, None)  # type: ignore[call-overload]
        self._capacity = capacity
        self._nodes: dict[tuple[int, int], int] = {}
        """Maps (the previous token's node, a token id) to that token's node."""
        self._head_rows: dict[int, int] = {}
        self._pass = self._head_pass = RecordedPass(0, range(0))

    def reserve(self, layer: nn.Linear, count: int) -> Tensor | None:
        """Return the buffer for the `count` rows that `layer` outputs in this pass, or None.

        The buffer holds only the first rows if the cache is nearly full. A layer that sees only
        some of the pass's tokens, such as an expert, is not cached.
        """
        in_body = layer in self._layers
        cached, current = (
            (self._layers[layer], self._pass) if in_body else (self._head, self._head_pass)
        )
        return cached.reserve(current.rows) if cached and count == current.tokens else None

    def recorded(self, layer: nn.Linear, product: PackedMatmul) -> Callable[[Tensor], Tensor]:
        """Wrap `product`, the matmul of `layer`, so that it saves its outputs in the cache."""

        def run(x: Tensor) -> Tensor:
            batch_shape = x.shape[:-1]
            buffer = self.reserve(layer, batch_shape.numel())
            # The caller overwrites logits, so the head cannot write directly into the cache.
            if buffer is not None and len(buffer) == batch_shape.numel() and layer in self._layers:
                return product(x, buffer.view(*batch_shape, layer.out_features))
            y = product(x)
            if buffer is not None:
                buffer.copy_(y.flatten(0, -2)[: len(buffer)])
            return y

        return run

    def expect_tree(self, tree: PrefixTree) -> list[int]:
        """Announce that the next pass runs over `tree`. Returns each sequence's last node.

        That pass must compute logits for those last tokens.
        """
        rows = self._start_pass(len(tree.tokens))
        nodes = _map_to_nodes(tree, lambda key: self._add_node(key, next(rows, None)))
        return self._expect_logits([nodes[path[-1]] for path in tree.paths])

    def expect_runs(self, runs: Sequence[tuple[int, Sequence[int]]]) -> list[int]:
        """Announce that the next pass runs over `runs`, each a (previous node, new tokens) pair.

        Returns each run's last node. The pass must compute logits for those last tokens.
        """
        rows = self._start_pass(sum(len(tokens) for _, tokens in runs))
        ends = []
        for node, tokens in runs:
            for token in tokens:
                node = self._add_node((node, token), next(rows, None))
            ends.append(node)
        return self._expect_logits(ends)

    @contextmanager
    def replaying(self, tree: PrefixTree, sources: Sequence[int]) -> Iterator[HeadLookup | None]:
        """Make the linear layers look up the tokens of `tree` in the cache, within this context.

        Yields the same kind of lookup for the head, whose inputs are the tokens at the indices
        `sources` of the row.
        """
        nodes = _map_to_nodes(tree, lambda key: self._nodes.get(key, ABSENT))
        rows, head = torch.tensor(nodes), self._head
        scored = torch.tensor([self._head_rows.get(nodes[index], ABSENT) for index in sources])
        for cached in filter(None, (*self._layers.values(), head)):
            cached.project_weights()
        forwards = {m: partial(cached.forward, rows) for m, cached in self._layers.items()}
        with hf_internals.override_forwards(forwards):
            yield head and (lambda chunk, *args: head.lookup(scored[chunk], *args))

    def _start_pass(self, tokens: int) -> Iterator[int]:
        self._pass = self._pass.next(tokens, self._capacity)
        return iter(self._pass.rows)

    def _add_node(self, key: tuple[int, int], row: int | None) -> int:
        return self._nodes.get(key, ABSENT) if row is None else self._nodes.setdefault(key, row)

    def _expect_logits(self, nodes: list[int]) -> list[int]:
        self._head_pass = self._head_pass.next(len(nodes), self._capacity if self._pass.rows else 0)
        self._head_rows.update(zip(nodes, self._head_pass.rows, strict=False))
        self._head_rows.pop(ABSENT, None)
        return nodes


class ActivationCache:
    """Passes a `Recording` from the sampler to a learner that shares its weights."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        """The capacity of a recording, in tokens."""
        self.recording: Recording | None = None
        # The buffers are reused from step to step. Pages that are never written use no memory.
        self._buffers: dict[nn.Linear, Tensor] = {}

    def record(self, module: PreTrainedModel, head: LogProbHead) -> Recording:
        """Start a new recording, which overwrites the previous one."""
        if not self._buffers:
            layers = hf_internals.linear_layers(module, head)
            self._buffers = {m: m.weight.new_empty(self.tokens, m.out_features) for m in layers}
        self.recording = Recording(self._buffers, module.get_output_embeddings(), self.tokens)
        return self.recording

    def disable_to_free_memory(self) -> bool:
        """Disable the cache to free memory. Returns False if it was disabled already."""
        capacity, self.tokens, self.recording, self._buffers = self.tokens, 0, None, {}
        return capacity > 0


def _map_to_nodes(tree: PrefixTree, find_node: Callable[[tuple[int, int]], int]) -> list[int]:
    """Return each token's node in `tree`. `find_node` maps (parent node, token id) to a node."""
    nodes: list[int] = []
    for start, stop, parent in tree.segments:
        last = START if parent is None else nodes[tree.segments[parent].stop - 1]
        for token in tree.tokens[start:stop]:
            last = find_node((last, token))
            nodes.append(last)
    return nodes
