"""The engine's cache of a hybrid model's mixer states, and the forward pass that uses it.

A *slot* holds one sequence's state in every mixer, after some number of its tokens.
`inference/state_manager.py` hands out the slots.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple, Self

import torch
from torch import Tensor

from burnish.model.device import copy_to_device
from burnish.model.kv_cache import TokenSpan
from burnish.model.mixers import MixerCall, MixerLayout, MixerState, SegmentBatches

NO_STATE = 0
"""The reserved slot that means "no earlier state", as at the start of a sequence. A batch's padding
rows write their states to it."""


class StateRun(NamedTuple):
    """A range [start, stop) of a request's tokens, which a mixer runs in one call.

    The mixer reads its initial state from the slot `source`, and writes its final state to
    `target`.
    """

    request_id: int
    start: int
    stop: int
    source: int
    target: int


class StateCache:
    """The state tensors of all mixers, for the slots 1 to `slots`."""

    def __init__(self) -> None:
        self.slots = 0
        self._layers: dict[int, MixerState] = {}

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for state in self._layers.values() for tensor in state]

    def read(self, layer_index: int, slots: Tensor) -> MixerState:
        return tuple(tensor.index_select(0, slots) for tensor in self._layers[layer_index])

    def write(self, layer_index: int, slots: Tensor, state: MixerState) -> None:
        """Store a batch's state in `slots`. The first write to a layer allocates its tensors."""
        if layer_index not in self._layers:
            self._layers[layer_index] = tuple(map(self._allocate, state))
        for tensor, new in zip(self._layers[layer_index], state, strict=True):
            tensor.index_copy_(0, slots, new.to(tensor.dtype))

    def grow(self, slots: int) -> None:
        """Reallocate the cache with more slots, one mixer at a time, keeping its contents."""
        self.slots = slots
        for index, old in self._layers.items():
            self._layers[index] = new = tuple(map(self._allocate, old))
            for target, source in zip(new, old, strict=True):
                target[: len(source)] = source

    def _allocate(self, like: Tensor) -> Tensor:
        tensor = like.new_empty(self.slots + 1, *like.shape[1:])
        tensor[NO_STATE] = 0
        return tensor


class _Transfer(NamedTuple):
    """The slots from which a batch reads its initial states, and to which it writes final ones.

    `sources` is None if the batch's segments are at the start of their sequences.
    """

    sources: Tensor | None
    targets: Tensor


class CachedMixerLayout(MixerLayout):
    """The `MixerLayout` of the inference engine. One pass may both prefill and decode."""

    def __init__(
        self,
        cache: StateCache,
        batches: SegmentBatches,
        transfers: Sequence[_Transfer],
        copies: Tensor | None = None,
    ) -> None:
        super().__init__(batches)
        self._cache, self._transfers, self._copies = cache, transfers, copies

    @classmethod
    def for_decoding(cls, cache: StateCache, slots: Tensor) -> Self:
        """Build a layout that advances each of `slots` by one token, for CUDA graph capture."""
        batches = SegmentBatches([[[row] for row in range(len(slots))]], slots.device)
        return cls(cache, batches, [_Transfer(slots, slots)])

    @classmethod
    def for_runs(
        cls,
        cache: StateCache,
        spans: Sequence[TokenSpan],
        runs: Sequence[StateRun],
        copies: Sequence[tuple[int, int]],
        device: torch.device,
    ) -> Self:
        """Build the layout for a pass over `spans`, which are divided into `runs`.

        After the runs, states are copied between the (source, target) slots in `copies`. A run may
        read the slot that an earlier run writes. Independent runs of one length are batched.
        """

        def tensor(slots: Sequence[object]) -> Tensor:
            return copy_to_device(torch.tensor(slots), device)

        first_rows = accumulate((span.size for span in spans), initial=0)
        offsets = {x.request_id: row - x.start for x, row in zip(spans, first_rows, strict=False)}
        depth_after: dict[int, int] = {}
        by_shape: dict[tuple[int, int, bool], list[StateRun]] = defaultdict(list)
        for run in runs:
            depth = depth_after.get(run.source, 0)
            depth_after[run.target] = depth + 1
            by_shape[depth, run.stop - run.start, run.source == NO_STATE].append(run)
        rows, transfers = [], []
        for (_, _, from_start), batch in sorted(by_shape.items()):
            batch.sort(key=lambda run: offsets[run.request_id] + run.start)
            shifted = ((run, offsets[run.request_id]) for run in batch)
            rows.append([range(run.start + shift, run.stop + shift) for run, shift in shifted])
            sources = None if from_start else tensor([run.source for run in batch])
            transfers.append(_Transfer(sources, tensor([run.target for run in batch])))
        return cls(
            cache, SegmentBatches(rows, device), transfers, tensor(copies).T if copies else None
        )

    def run_batches(self, layer_index: int, calls: Sequence[MixerCall]) -> None:
        cache = self._cache
        for call, (sources, targets) in zip(calls, self._transfers, strict=True):
            initial = () if sources is None else cache.read(layer_index, sources)
            cache.write(layer_index, targets, call(initial))
        if self._copies is not None:
            cache.write(layer_index, self._copies[1], cache.read(layer_index, self._copies[0]))
