"""The built-in sampler's model runner: prefill prompts, then decode one token per step.

`PagedDecoder` uses our paged KV cache, and `PlainDecoder` uses the stock `transformers` cache.
`RecordedDecoder` wraps a decoder to fill the activation cache.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Protocol

from torch import Tensor

from burnish.model import hf_internals
from burnish.model.activation_cache import Recording
from burnish.model.cached_prefix import CachedPrefix, Continuation, ResumeLayout
from burnish.model.cuda_graphs import Graphs
from burnish.model.kv_cache import (
    CacheCapacity,
    DecodeMetadata,
    KVCache,
    LayerCache,
    SequencePosition,
)
from burnish.model.network import Network
from burnish.model.paged_attention import PrefillLayout
from burnish.model.prefix_tree import build_tree
from burnish.types import TokenIds


class Decoder(Protocol):
    """Runs the forward passes of generation, and owns their KV cache."""

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        """Prefill prompts into free cache slots in one pass. Returns their next-token logits."""

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        """Set the batch for the next `steps` decode steps. Sequences left out have ended."""

    def step(self, tokens: Tensor) -> Tensor:
        """Decode each sequence's newest token. The logits are valid until the next pass."""

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        """Copy the KV cache of a sequence that has just ended. Requires the paged cache."""

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        """The same as `prefill`, for prompts that start with a cached prefix."""


@contextmanager
def decoders(
    network: Network, recording: Recording | None = None
) -> Iterator[Callable[[CacheCapacity], Decoder]]:
    """Prepare `network` for decoding, and yield a function that creates decoders.

    The weights must not change within this context. A `recording` requires the paged cache.
    """
    with network.decoding(recording) as head:
        ready = replace(network, head=head)

        def make(capacity: CacheCapacity) -> Decoder:
            decoder = (
                PagedDecoder(ready, capacity) if network.has_paged_cache else PlainDecoder(ready)
            )
            return RecordedDecoder(decoder, recording) if recording else decoder

        yield make


@contextmanager
def open_decoder(network: Network, capacity: CacheCapacity) -> Iterator[Decoder]:
    """Prepare `network` for decoding, and yield a single decoder."""
    with decoders(network) as make:
        yield make(capacity)


class PagedDecoder:
    """The decoder of the packed path: continuous batching over the paged KV cache."""

    def __init__(self, network: Network, capacity: CacheCapacity) -> None:
        self._network = network
        self.cache = KVCache(capacity)
        capture = network.kernels.capture
        self._graphs = Graphs(capture(), network.device) if capture else None
        self._metadata: DecodeMetadata

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        network = self._network
        tree = build_tree(list(prompts.values()))
        layout = PrefillLayout(self.cache, tree, list(prompts), network.tree_layout(tree))
        features = network.run_packed(network.ids(tree.tokens), layout.positions, layout)
        return network.head.logits(features[[path[-1] for path in tree.paths]])

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        if self._graphs:
            rows = self._graphs.bucket(len(cursors))
            self._graphs.set_batch(self.cache.allocate_batch(cursors, steps, padded=rows))
        else:
            metadata = self.cache.allocate_batch(cursors, steps)
            self._metadata = DecodeMetadata(*(table.to(self._network.device) for table in metadata))

    def step(self, tokens: Tensor) -> Tensor:
        if self._graphs:
            features = self._graphs.run(self._pass, tokens)
        else:
            features = self._pass(tokens, self._metadata)
        return self._network.head.logits(features)

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        indices = self._network.ids(self.cache.cache_indices(cursor))
        layers = self.cache.layers
        return CachedPrefix(
            [LayerCache(*(x.index_select(1, indices) for x in layer)) for layer in layers]
        )

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        network = self._network
        layout = ResumeLayout(self.cache, prompts, network.device)
        tokens = network.ids([token for prompt in prompts for token in prompt.tokens])
        features = network.run_packed(tokens, layout.positions, layout)
        return network.head.logits(features[[edge - 1 for edge in layout.edges[1:]]])

    def _pass(self, tokens: Tensor, metadata: DecodeMetadata) -> Tensor:
        """Run one decode step. It uses only device tensors, so a CUDA graph can capture it."""
        layout = self._network.kernels.decode_layout(self.cache, metadata)
        features = self._network.run_packed(tokens, layout.positions, layout)
        metadata.lengths.add_(1)
        return features


class PlainDecoder:
    """The decoder of the plain tier, which uses the stock cache.

    It holds one prompt at a time. That prompt's samples start together, so they need no padding.
    """

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache: dict[str, Any] = {}
        self._samples: list[int] = []
        self._position = 0

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        (prompt,) = prompts.values()
        features, self._cache = self._network.run_unpacked(prompt, use_cache=True)
        self._samples, self._position = [], len(prompt)
        return self._network.head.logits(features[-1:])

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        samples = [cursor.sample for cursor in cursors]
        if samples != self._samples:
            rows = [self._samples.index(sample) if self._samples else 0 for sample in samples]
            (cache,) = self._cache.values()
            cache.reorder_cache(self._network.ids(rows))
            self._samples = samples

    def step(self, tokens: Tensor) -> Tensor:
        network = self._network
        inputs = {
            "input_ids": tokens[:, None],
            "position_ids": tokens.new_full((len(tokens), 1), self._position),
            "use_cache": True,
        }
        features, self._cache = hf_internals.run_to_head(
            network.module, network.head, inputs | self._cache
        )
        self._position += 1
        return network.head.logits(features[:, -1])

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        raise NotImplementedError("a stock cache may hold more than keys and values")

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        raise NotImplementedError("a stock cache may hold more than keys and values")


class RecordedDecoder:
    """Wraps a decoder, and tells a `Recording` which tokens each forward pass runs."""

    def __init__(self, inner: Decoder, recording: Recording) -> None:
        self._inner = inner
        self._recording = recording
        self._prompt_ends: dict[int, int] = {}
        self._newest: dict[tuple[int, int], int] = {}

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        ends = self._recording.expect_tree(build_tree(list(prompts.values())))
        self._prompt_ends.update(zip(prompts, ends, strict=True))
        return self._inner.prefill(prompts)

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        self._newest = {
            c[:2]: self._prompt_ends[c.slot] if c.length == 1 else self._newest[c[:2]]
            for c in cursors
        }
        self._inner.seat(cursors, steps)

    def step(self, tokens: Tensor) -> Tensor:
        runs = zip(self._newest.values(), tokens[:, None].tolist(), strict=True)
        nodes = self._recording.expect_runs(list(runs))
        self._newest = dict(zip(self._newest, nodes, strict=True))
        return self._inner.step(tokens)

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        has_decoded = cursor.length > 1
        node = self._newest[cursor[:2]] if has_decoded else self._prompt_ends[cursor.slot]
        return self._inner.past(cursor)._replace(node=node)

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        ends = self._recording.expect_runs([(p.past.node, p.tokens) for p in prompts])
        self._prompt_ends.update(zip((prompt.slot for prompt in prompts), ends, strict=True))
        return self._inner.resume(prompts)
