"""The scheduler and model runner for models that use the stock `transformers` KV cache.

These are the models on the plain tier (`model.tier=plain`). That cache cannot mix sequences of
different lengths. So requests with the same prompt start together, and the next prompt waits until
they have all finished. Nothing is cached from one prompt to the next.
"""

from typing import Any

from torch import Tensor

from burnish.inference.sequence import ScheduledBatch, SequenceState
from burnish.inference.stats import EngineStats
from burnish.model import hf_head
from burnish.model.kv_cache import MAX_RUNNING
from burnish.model.moe import record_routes
from burnish.model.network import Network
from burnish.types import ExpertRoutes, TokenIds


class PlainScheduler:
    """Runs the requests for one prompt at a time, as many at once as fit in `cache_tokens`."""

    def __init__(self, cache_tokens: int, stats: EngineStats) -> None:
        self._cache_tokens, self._stats = cache_tokens, stats
        self._waiting: dict[TokenIds, list[SequenceState]] = {}
        self.running: list[SequenceState] = []

    def add(self, sequence: SequenceState) -> None:
        sequence.computed = 0
        self._waiting.setdefault(tuple(sequence.tokens), []).append(sequence)

    def remove(self, sequence: SequenceState) -> None:
        if sequence in self.running:
            self.running.remove(sequence)
        else:
            self._stop_waiting(tuple(sequence.tokens), [sequence])

    def schedule(self) -> ScheduledBatch:
        if not self.running:
            prompt, waiting = min(self._waiting.items(), key=lambda item: item[1][0])
            length = len(prompt) + max(sequence.tokens_left for sequence in waiting)
            self.running = waiting[: max(1, min(MAX_RUNNING, self._cache_tokens // length))]
            self._stop_waiting(prompt, self.running)
            self._stats.prefilled_tokens += len(prompt)
        usage = len(self.running) * len(self.running[0].tokens) / max(1, self._cache_tokens)
        self._stats.cache_usage = max(self._stats.cache_usage, min(1.0, usage))
        self._stats.count_passes(1, len(self.running))
        return ScheduledBatch(sampled=list(self.running))

    def finish_pass(self, batch: ScheduledBatch) -> None:
        for sequence in batch.sampled:
            sequence.computed = len(sequence.tokens) - 1

    def _stop_waiting(self, prompt: TokenIds, sequences: list[SequenceState]) -> None:
        self._waiting[prompt] = [x for x in self._waiting[prompt] if x not in sequences]
        if not self._waiting[prompt]:
            del self._waiting[prompt]


class PlainRunner:
    """Prefills the prompt that a batch shares once, then decodes all its requests together."""

    def __init__(self, network: Network, record_routing: bool) -> None:
        self._network, self._record_routing = network, record_routing
        self._cache: dict[str, Any] = {}
        self._cache_rows: dict[SequenceState, int] = {}
        self._routes: dict[SequenceState, list[bytes]] = {}
        self.allocated_tokens = 0

    def run(self, batch: ScheduledBatch) -> Tensor:
        """Run one forward pass. Returns the next-token logits of `batch.sampled`."""
        sequences, module = batch.sampled, self._network.module
        self.allocated_tokens = sum(len(sequence.tokens) for sequence in sequences)
        prefilling = not sequences[0].computed
        with record_routes(module, self._record_routing) as routes:
            logits = self._prefill(sequences) if prefilling else self._decode(sequences)
        if prefilling:
            self._routes = {sequence: list(routes) for sequence in sequences}
        else:
            for sequence, route in zip(sequences, routes, strict=False):
                self._routes[sequence].append(route)
        return logits

    def decode_next(self, tokens: Tensor) -> Tensor:
        raise NotImplementedError("the plain tier decodes one step at a time")

    def routes_of(self, sequence: SequenceState) -> ExpertRoutes:
        """Return the MoE experts that each of the sequence's cached tokens used, if recorded."""
        return tuple(self._routes.get(sequence, ()))

    def _prefill(self, sequences: list[SequenceState]) -> Tensor:
        self._cache = {}  # Free the previous prompt's cache first.
        features, self._cache = self._network.run_unpacked(sequences[0].tokens, use_cache=True)
        self._cache_rows = dict.fromkeys(sequences, 0)
        return self._network.head.logits(features[-1:]).repeat(len(sequences), 1)

    def _decode(self, sequences: list[SequenceState]) -> Tensor:
        network, rows = self._network, {sequence: n for n, sequence in enumerate(sequences)}
        if rows != self._cache_rows:
            (cache,) = self._cache.values()
            cache.reorder_cache(network.ids([self._cache_rows[x] for x in sequences]))
            self._cache_rows = rows
        tokens = network.ids([sequence.tokens[-1:] for sequence in sequences])
        positions = tokens.new_full(tokens.shape, sequences[0].computed)
        inputs = {"input_ids": tokens, "position_ids": positions, "use_cache": True, **self._cache}
        features, self._cache = hf_head.run_to_head(network.module, network.head, inputs)
        return network.head.logits(features[:, -1])
