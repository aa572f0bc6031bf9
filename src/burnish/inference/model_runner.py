"""The engine's model runner: runs scheduled batches over the paged KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import cast

import torch
from torch import Tensor

from burnish.images import ImageToken, plain_ids
from burnish.inference.block_manager import BlockManager
from burnish.inference.sequence import ScheduledBatch, SequenceState
from burnish.inference.state_manager import StateManager
from burnish.model.cuda_graphs import DecodeGraphs
from burnish.model.image_inputs import ImageInputs, ImageRun, find_runs
from burnish.model.kv_cache import PAGE, BatchMetadata, KVCache, TokenSpan, build_metadata, slot_of
from burnish.model.mixers import MixerLayout
from burnish.model.moe import record_routes
from burnish.model.network import Network
from burnish.model.state_cache import CachedMixerLayout, StateCache
from burnish.types import ExpertRoutes


@dataclass
class DecodeState:
    """The KV cache, the weights in the compute dtype, and the CUDA graphs that read both.

    With CUDA graphs, this state is kept between rollouts, so that each graph is captured only once.
    """

    cache: KVCache = field(default_factory=lambda: KVCache(pages=0))
    weight_copies: dict[Tensor, Tensor] = field(default_factory=dict)
    """Each weight's copy in the compute dtype."""
    graphs: DecodeGraphs | None = None

    def free_for_training(self, network: Network, keep_weight_copies: bool) -> None:
        """Free the KV cache and the weight copies, to make room for training.

        With `keep_weight_copies`, copies that CUDA graphs read are kept. If they are freed, they
        may get other addresses next time, and the graphs must then be captured again.
        """
        if self.graphs:
            with network.inference_context():
                self.cache.resize(0)
        else:
            self.cache = KVCache(pages=0)
        if not (self.graphs and keep_weight_copies):
            self.weight_copies.clear()


class ModelRunner:
    """Runs the model on the scheduler's batches, and sizes the KV cache's tensors."""

    def __init__(
        self,
        network: Network,
        blocks: BlockManager,
        record_routing: bool,
        state: DecodeState,
        state_slots: StateManager | None = None,
    ) -> None:
        """`state_slots` allocates the recurrent states of a hybrid model, and is otherwise None."""
        self._state_slots, self._mixer_states = state_slots, StateCache()
        self._network, self._blocks, self._record_routing = network, blocks, record_routing
        if network.kernels.capture and not state.graphs:
            state.graphs = DecodeGraphs(network.kernels.capture, network.device)
        self._cache, self._graphs = state.cache, state.graphs
        self._addresses_checked = False
        """Whether the graphs have been given the current addresses of the weights and the cache."""
        self._routes: dict[int, bytes] = {}
        """The experts that the token in each slot of the cache was routed to."""

    @property
    def allocated_tokens(self) -> int:
        """The allocated size of the KV cache, in tokens.

        A hybrid model also allocates recurrent states. If they have used a larger fraction of their
        capacity than the KV cache has, the result is that fraction of the KV cache's capacity.
        """
        pages = self._cache.pages
        if slots := self._state_slots:
            pages = max(pages, self._blocks.capacity * self._mixer_states.slots // slots.capacity)
        return pages * PAGE

    def run(self, batch: ScheduledBatch) -> Tensor:
        """Run one forward pass. Returns the next-token logits of `batch.sampled`."""
        network, rows = self._network, sorted(set(batch.logit_rows))
        self._grow_cache()
        network.hook.before_sampling_pass(batch.spans, rows)
        tokens = network.ids(
            plain_ids([t for x in batch.spans for t in x.tokens[x.start : x.stop]])
        )
        copies = [(source, target) for target, source in batch.copies.items()]
        with_query_blocks = network.kernels.paged_layout.needs_query_blocks
        metadata = build_metadata(batch.spans, copies, with_query_blocks)
        images = self._encode_images(batch.spans, metadata.rope_shifts)
        if self._graphs and batch.only_decodes:
            if not self._addresses_checked:
                module, layout = network.module, network.kernels.paged_layout
                cached = layout.captured_tensors(self._cache) + self._mixer_states.tensors
                self._graphs.bind([*module.parameters(), *module.buffers(), *cached])
                self._addresses_checked = True
            if slots_by_request := {run.request_id: run.target for run in batch.state_runs}:
                state_slots = [slots_by_request[span.request_id] for span in batch.spans]
                metadata = replace(metadata, state_slots=torch.tensor(state_slots))
            self._graphs.set_batch(metadata)
            return self.decode_next(tokens)
        with record_routes(network.module, self._record_routing) as routes:
            mixers = self._plan_mixers(batch)
            features = self._forward(tokens, metadata.to(network.device), mixers, images)
        if routes:
            slots = [slot_of(x.pages, n) for x in batch.spans for n in range(x.start, x.stop)]
            self._routes.update(zip(slots, routes, strict=True))
            self._routes.update({t: self._routes[s] for t, s in batch.copies.items()})
        if not rows:
            return features[:0]
        logits = network.head.logits(features if len(rows) == len(tokens) else features[rows])
        if len(rows) == len(batch.logit_rows):
            return logits
        index_of = {row: index for index, row in enumerate(rows)}
        return logits[[index_of[row] for row in batch.logit_rows]]

    def decode_next(self, tokens: Tensor) -> Tensor:
        """Run one decode step of the current batch as a CUDA graph. Returns the logits."""
        assert self._graphs
        return self._network.head.logits(self._graphs.run(self._decode_and_advance, tokens))

    def routes_of(self, sequence: SequenceState) -> ExpertRoutes:
        """Return the MoE experts that each of the sequence's cached tokens used, if recorded."""
        positions = range(sequence.computed if self._record_routing else 0)
        return tuple(self._routes[slot_of(sequence.pages, position)] for position in positions)

    def _grow_cache(self) -> None:
        """Make the tensors large enough for the pages that have been handed out, by doubling."""
        blocks = self._blocks
        if blocks.highest_page > self._cache.pages:
            self._cache.resize(min(2 * blocks.highest_page, blocks.capacity))
            self._addresses_checked = False
        if (slots := self._state_slots) and slots.highest_slot > self._mixer_states.slots:
            self._mixer_states.grow(min(2 * slots.highest_slot, slots.capacity))
            self._addresses_checked = False

    def _plan_mixers(self, batch: ScheduledBatch) -> MixerLayout | None:
        if not self._state_slots:
            return None
        plan = (batch.spans, batch.state_runs, batch.state_copies)
        return CachedMixerLayout.for_runs(self._mixer_states, *plan, self._network.device)

    def _encode_images(self, spans: Sequence[TokenSpan], rope_shifts: Tensor) -> ImageInputs | None:
        """Encode the images in a pass's tokens, and update `rope_shifts` in place.

        `rope_shifts` holds an offset to each token's RoPE position. All earlier images in the
        token's sequence contribute to the offset, including images that are already cached.
        """
        network, row = self._network, 0
        runs: list[ImageRun] = []
        for span in spans:
            if span.image_ends:
                runs += find_runs(span.tokens[span.start : span.stop], row, span.start)
            for end in (end for end in span.image_ends if end + 1 < span.stop):
                image = cast(ImageToken, span.tokens[end]).image
                if shift := network.require_image_encoder().rope_shift(network.module, image):
                    rope_shifts[row + max(0, end + 1 - span.start) : row + span.size] += shift
            row += span.size
        return network.encode_images(runs)

    def _forward(
        self,
        tokens: Tensor,
        metadata: BatchMetadata,
        mixers: MixerLayout | None,
        images: ImageInputs | None = None,
    ) -> Tensor:
        layout = self._network.kernels.paged_layout(self._cache, metadata)
        if self._network.fused_decoder:
            return self._network.fused_decoder(tokens, layout)
        positions = layout.positions + metadata.rope_shifts
        layer_scope = mixers.around_layers(None) if mixers else None
        return self._network.run_packed(
            tokens, positions, layout, layer_scope=layer_scope, images=images
        )

    def _decode_and_advance(self, tokens: Tensor, metadata: BatchMetadata) -> Tensor:
        """Run one decode step. It uses only device tensors, so a CUDA graph can capture it."""
        mixers = None
        if self._state_slots:
            mixers = CachedMixerLayout.for_decoding(self._mixer_states, metadata.state_slots)
        features = self._forward(tokens, metadata, mixers)
        metadata.positions.add_(1)
        return features
