"""Running a model a token at a time, on either tier."""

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
    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        """Put prompts in free slots, in one pass. Returns the logits that follow each."""

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        """Name the sequences of the next `steps` passes. One that is left out has ended."""

    def step(self, tokens: Tensor) -> Tensor:
        """From each seated sequence's newest token, to logits that last until the next pass."""

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        """Of a sequence that has just ended. Only on the shared tier."""

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        """As `prefill`, for prompts that start with a past."""


@contextmanager
def decoders(
    network: Network, recording: Recording | None = None
) -> Iterator[Callable[[CacheCapacity], Decoder]]:
    """Gives what makes a decoder. The weights must not change within this.

    Only the shared tier can be recorded.
    """
    with network.decoding(recording) as head:
        ready = replace(network, head=head)

        def make(capacity: CacheCapacity) -> Decoder:
            decoder = SharedDecoder(ready, capacity) if network.shared else PlainDecoder(ready)
            return RecordedDecoder(decoder, recording) if recording else decoder

        yield make


@contextmanager
def open_decoder(network: Network, capacity: CacheCapacity) -> Iterator[Decoder]:
    with decoders(network) as make:
        yield make(capacity)


class SharedDecoder:
    def __init__(self, network: Network, capacity: CacheCapacity) -> None:
        self._network = network
        self.cache = KVCache(capacity)
        capture = network.kernels.capture
        self._graphs = Graphs(capture(), network.device) if capture else None
        self._seats: DecodeMetadata

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        network = self._network
        tree = build_tree(list(prompts.values()))
        layout = PrefillLayout(self.cache, tree, list(prompts), network.tree_layout(tree))
        features = network.run_packed(network.ids(tree.tokens), layout.positions, layout)
        return network.head.logits(features[[path[-1] for path in tree.paths]])

    def seat(self, cursors: Sequence[SequencePosition], steps: int) -> None:
        if self._graphs:
            rows = self._graphs.bucket(len(cursors))
            self._graphs.seat(self.cache.seat(cursors, steps, padded=rows))
        else:
            seats = self.cache.seat(cursors, steps)
            self._seats = DecodeMetadata(*(table.to(self._network.device) for table in seats))

    def step(self, tokens: Tensor) -> Tensor:
        if self._graphs:
            features = self._graphs.run(self._pass, tokens)
        else:
            features = self._pass(tokens, self._seats)
        return self._network.head.logits(features)

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        places = self._network.ids(self.cache.places_of(cursor))
        layers = self.cache.layers
        return CachedPrefix(
            [LayerCache(*(x.index_select(1, places) for x in layer)) for layer in layers]
        )

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        network = self._network
        layout = ResumeLayout(self.cache, prompts, network.device)
        tokens = network.ids([token for prompt in prompts for token in prompt.tokens])
        features = network.run_packed(tokens, layout.positions, layout)
        return network.head.logits(features[[edge - 1 for edge in layout.edges[1:]]])

    def _pass(self, tokens: Tensor, seats: DecodeMetadata) -> Tensor:
        """Reads and writes only tensors on the device, so that it can be captured as a graph."""
        layout = self._network.kernels.decode_layout(self.cache, seats)
        features = self._network.run_packed(tokens, layout.positions, layout)
        seats.lengths.add_(1)
        return features


class PlainDecoder:
    """The stock cache. It has one slot, whose samples start together and so need no padding."""

    def __init__(self, network: Network) -> None:
        self._network = network
        self._cache: dict[str, Any] = {}
        self._samples: list[int] = []
        self._position = 0

    def prefill(self, prompts: Mapping[int, TokenIds]) -> Tensor:
        (prompt,) = prompts.values()
        features, self._cache = self._network.run_stock(prompt, use_cache=True)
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
    """Tells a recording which tokens each of a decoder's passes is over."""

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
        marks = self._recording.expect_runs(list(runs))
        self._newest = dict(zip(self._newest, marks, strict=True))
        return self._inner.step(tokens)

    def past(self, cursor: SequencePosition) -> CachedPrefix:
        seated = cursor.length > 1
        mark = self._newest[cursor[:2]] if seated else self._prompt_ends[cursor.slot]
        return self._inner.past(cursor)._replace(mark=mark)

    def resume(self, prompts: Sequence[Continuation]) -> Tensor:
        ends = self._recording.expect_runs([(p.past.mark, p.tokens) for p in prompts])
        self._prompt_ends.update(zip((prompt.slot for prompt in prompts), ends, strict=True))
        return self._inner.resume(prompts)
