"""Reuse of rollout activations: linear layers' outputs, saved by the sampler for the learner.

A step's first update uses the same weights and the same tokens as the sampler did. Its forward pass
still runs, but each matmul becomes a lookup. The cache attaches as the network's `PassHook`.

Every cached row y is verified before use (Freivalds' check). For a few random vectors r, it must
satisfy y.r = x.(W'r) + bias.r, where x is the learner's own input. A row that fails is recomputed.
So a sampler error beyond the tolerance never reaches a gradient, and it still shows in the mismatch
metrics.
"""

import heapq
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import accumulate

import torch
from torch import Tensor, nn

from burnish.model import hf_layers, matmul, training_matmul
from burnish.model.device import int64_tensor
from burnish.model.head import HeadLookup
from burnish.model.kv_cache import TokenSpan
from burnish.model.matmul import PackedMatmul, RowProjection
from burnish.model.network import Network, PassHook
from burnish.model.prefix_tree import PrefixTree
from burnish.types import Metrics

_ABSENT = 0
"""A spare cache row that stands for "not cached". What is written to it is never used."""
_EMPTY_PREFIX = 0
"""The hash that precedes a sequence's first token."""
_TOLERANCES = {torch.float32: 2e-5, torch.bfloat16: torch.finfo(torch.bfloat16).eps}
"""The largest error that is accepted in a cached output, relative to that output's norm, by compute
dtype. In bfloat16, it must allow for the rounding of the weights and of the output."""
_CHECK_VECTORS = 8
"""Random vectors per Freivalds' check. With 8, a row whose error is ten times the tolerance passes
with probability 3e-7."""


class ActivationCache(PassHook):
    """Saves linear layers' outputs during sampling, for reuse in the learner's first update."""

    def __init__(self, tokens: int) -> None:
        self._tokens = tokens
        self._recording: _Recording | None = None
        # The buffers are reused from step to step. Pages that are never written use no memory.
        self._buffers: dict[nn.Linear, Tensor] = {}

    def for_rollout(self, network: Network) -> Network:
        """Clear the cache, and return a network that saves its activations as it samples."""
        if not self._tokens:
            return network
        if not self._buffers:
            layers = hf_layers.linear_layers(network.module, network.head)
            rows, dtype = self._tokens + 1, network.dtype
            self._buffers = {m: torch.empty(rows, m.out_features, dtype=dtype) for m in layers}
        head = network.module.get_output_embeddings()
        recording = _Recording(self._buffers, head, self._tokens, network.kernels.project_rows)
        self._recording = recording
        by_weight = {layer.weight: cached for layer, cached in recording.layers.items()}

        def prepack(weight: Tensor, bias: Tensor | None) -> PackedMatmul:
            return RecordedMatmul(network.kernels.prepack(weight, bias), by_weight[weight])

        return replace(network.with_kernels(prepack=prepack), hook=recording)

    def around_micro_batch(
        self, tree: PrefixTree, predictor_rows: Sequence[int]
    ) -> AbstractContextManager[HeadLookup | None]:
        return self._recording.replaying(tree, predictor_rows) if self._recording else nullcontext()

    def after_update(self) -> Metrics:
        layers = self._recording.layers.values() if self._recording else ()
        self._recording = None
        requested = sum(cached.requested * cached.weight.numel() for cached in layers)
        reused = sum(cached.reused * cached.weight.numel() for cached in layers)
        return {"reused_products": reused / requested} if requested else {}

    def free_memory(self) -> str | None:
        tokens, self._tokens, self._recording, self._buffers = self._tokens, 0, None, {}
        return "rollout.reuse_tokens=0" if tokens else None


@dataclass
class _CurrentPass:
    """The sampler's current forward pass: its number, and the cache row of each of its tokens."""

    number: int = 0
    rows: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=torch.long))

    def advance(self, rows: Sequence[int]) -> None:
        self.number, self.rows = self.number + 1, int64_tensor(rows)


class LayerActivations:
    """One linear layer's cached outputs, with one row for each distinct token."""

    def __init__(
        self, layer: nn.Linear, outputs: Tensor, current: _CurrentPass, project_rows: RowProjection
    ) -> None:
        self.weight, self.bias, self.current = layer.weight, layer.bias, current
        self.requested = self.reused = 0
        """How many rows the learner needed, and how many of those came from the cache."""
        self._layer, self._outputs, self._project_rows = layer, outputs, project_rows
        self._saved_passes, self._delegated = 0, False
        self._vectors = _random_vectors(layer.out_features)
        self._projected_weight = torch.empty(_CHECK_VECTORS, layer.in_features)
        self._projected_bias = torch.zeros(_CHECK_VECTORS)

    def save(self, outputs: Tensor) -> None:
        """Store the layer's outputs [tokens, features] for the current pass.

        A layer that ever runs on only some of a pass's tokens, as an MoE expert does, is not reused
        at all.
        """
        if len(outputs) == len(self.current.rows):
            self._outputs.index_copy_(0, self.current.rows, outputs)
            self._saved_passes += 1

    def delegate_saving(self) -> Tensor:
        """Return the buffer of cached outputs, which a fused kernel fills instead of `save`."""
        self._delegated = True
        return self._outputs

    def lookup(self, rows: Tensor, x: Tensor, out: Tensor | None = None) -> Tensor:
        """Return the layer's output for `x`: the cached `rows` if verified, else recomputed."""
        self.requested += len(x)
        saved_all = self._delegated or self._saved_passes == self.current.number
        if len(x) != len(rows) or not saved_all or (rows == _ABSENT).all():
            return matmul.linear(x, self.weight, self.bias, out)
        dtype = self._outputs.dtype
        if out is not None and out.dtype != dtype:
            return out.copy_(self._gather_verified(rows, x.to(dtype), None))
        return self._gather_verified(rows, x.to(dtype), out)

    def _gather_verified(self, rows: Tensor, x: Tensor, out: Tensor | None) -> Tensor:
        """Return the cached `rows`, after recomputing those that are absent or fail the check."""
        y, projected = self._project_rows(self._outputs, self._vectors, rows, out)
        error = projected - self._project_rows(x, self._projected_weight)[1] - self._projected_bias
        valid = error.norm(dim=1) < _TOLERANCES[y.dtype] * projected.norm(dim=1)
        valid &= rows != _ABSENT
        reused = int(valid.sum())
        self.reused += reused
        if reused < len(y):
            y[~valid] = matmul.linear(x[~valid], self.weight, self.bias)
        return y

    @torch.no_grad()
    def project_weights(self) -> None:
        """Project the weights onto the vectors of Freivalds' check, before a forward pass.

        It writes in place, so that it allocates nothing that would outlive the activations.
        """
        self._projected_weight.copy_(training_matmul.multiply(self._vectors, self.weight))
        if self.bias is not None:
            torch.mv(self._vectors, self.bias, out=self._projected_bias)

    def forward(self, rows: Tensor, x: Tensor) -> Tensor:
        """Replace the layer's `forward`: a cache lookup, with the usual backward pass."""
        return training_matmul.apply_linear(self._layer, partial(self.lookup, rows), x)


@cache
def _random_vectors(width: int) -> Tensor:
    return torch.randn(_CHECK_VECTORS, width, generator=torch.Generator().manual_seed(0))


@dataclass(frozen=True)
class RecordedMatmul:
    """Wraps a linear layer's matmul in the sampler, and saves its outputs in the cache."""

    inner: PackedMatmul
    cached: LayerActivations

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        y = self.inner(x, out)
        self.cached.save(y.flatten(0, -2))
        return y


class _Recording(PassHook):
    """The activations that one rollout has cached, and the sampler's hook that indexes them.

    A token is identified by a hash of its whole prefix. If the cache overflows, it keeps the tokens
    that are earliest in their sequences. That set does not depend on the order in which the sampler
    ran the tokens, so the gradient is reproducible bit for bit.
    """

    def __init__(
        self,
        buffers: Mapping[nn.Linear, Tensor],
        head: nn.Linear,
        capacity: int,
        project_rows: RowProjection,
    ) -> None:
        self._head, self._capacity = head, capacity
        self._pass, self._head_pass = _CurrentPass(), _CurrentPass()
        self.layers = {
            layer: LayerActivations(
                layer, buffer, self._head_pass if layer is head else self._pass, project_rows
            )
            for layer, buffer in buffers.items()
        }
        self._rows: dict[int, int] = {}
        """The cache row of each cached token, by its prefix's hash."""
        self._with_logits: set[int] = set()
        """The hashes of the tokens whose logits are cached too."""
        self._latest_first: list[tuple[int, int]] = []
        """A heap of the cached tokens, as (-position, hash)."""
        self._last_hashes: dict[int, tuple[int, int]] = {}
        """For each request, how many of its tokens have been hashed, and the last hash."""

    def before_sampling_pass(self, spans: Sequence[TokenSpan], logit_rows: Sequence[int]) -> None:
        hashes, new = [], set()
        for span in spans:
            for position, prefix in enumerate(self._hash_span(span), span.start):
                hashes.append(prefix)
                if prefix not in self._rows:
                    self._add(position, prefix)
                    new.add(prefix)
        self._pass.advance(self._take_rows(hashes, new))
        if scored := [hashes[row] for row in logit_rows]:
            self._head_pass.advance(self._take_rows(scored, set(scored) - self._with_logits))
            self._with_logits.update(prefix for prefix in scored if prefix in self._rows)

    @contextmanager
    def replaying(
        self, tree: PrefixTree, predictor_rows: Sequence[int]
    ) -> Iterator[HeadLookup | None]:
        """Make the linear layers look up the tokens of `tree` in the cache, within this context.

        Yields the same kind of lookup for the head, whose inputs are the `predictor_rows`.
        """
        hashes, head = _hash_tree(tree), self.layers.get(self._head)
        rows = int64_tensor([self._rows.get(prefix, _ABSENT) for prefix in hashes])
        has_logits = torch.tensor([hashes[index] in self._with_logits for index in predictor_rows])
        scored = torch.where(has_logits.bool(), rows[list(predictor_rows)], _ABSENT)
        for cached in self.layers.values():
            cached.project_weights()
        forwards = {m: partial(x.forward, rows) for m, x in self.layers.items() if x is not head}
        with hf_layers.override_forwards(forwards):
            yield (lambda chunk, *args: head.lookup(scored[chunk], *args)) if head else None

    def _hash_span(self, span: TokenSpan) -> list[int]:
        length, last = self._last_hashes.get(span.request_id, (0, _EMPTY_PREFIX))
        if length != span.start:
            last = reduce(_extend_hash, span.tokens[: span.start], _EMPTY_PREFIX)
        hashes = _hash_tokens(span.tokens[span.start : span.stop], last)
        self._last_hashes[span.request_id] = span.stop, hashes[-1]
        return hashes

    def _add(self, position: int, prefix: int) -> None:
        """Give a token a row. If the cache is full, evict the token with the highest position."""
        if len(self._rows) < self._capacity:
            heapq.heappush(self._latest_first, (-position, prefix))
            self._rows[prefix] = len(self._rows) + 1
        elif (dropped := heapq.heappushpop(self._latest_first, (-position, prefix))[1]) != prefix:
            self._rows[prefix] = self._rows.pop(dropped)
            self._with_logits.discard(dropped)

    def _take_rows(self, hashes: Sequence[int], wanted: set[int]) -> list[int]:
        """Return the cache row to write for each of `hashes`, and remove them from `wanted`.

        Only the first occurrence of a `wanted` token gets its row. The others get `_ABSENT`.
        """
        rows = []
        for prefix in hashes:
            rows.append(self._rows.get(prefix, _ABSENT) if prefix in wanted else _ABSENT)
            wanted.discard(prefix)
        return rows


def _extend_hash(prefix: int, token: int) -> int:
    # Python hashes integers in the same way in every process. A collision fails Freivalds' check.
    return hash((prefix, token))


def _hash_tokens(tokens: Sequence[int], prefix: int) -> list[int]:
    """Return the hash of each token's prefix, given the hash of what precedes `tokens`."""
    return list(accumulate(tokens, _extend_hash, initial=prefix))[1:]


def _hash_tree(tree: PrefixTree) -> list[int]:
    hashes: list[int] = []
    for start, stop, parent in tree.segments:
        prefix = _EMPTY_PREFIX if parent is None else hashes[tree.segments[parent].stop - 1]
        hashes += _hash_tokens(tree.tokens[start:stop], prefix)
    return hashes
