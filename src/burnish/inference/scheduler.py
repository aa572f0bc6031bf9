"""Continuous batching: which prompts and sequences hold the cache's slots and rows."""

from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from burnish.inference.sampling import open_stream
from burnish.model.kv_cache import PAGE, CacheCapacity, SequencePosition
from burnish.model.prefix_tree import common_prefix
from burnish.types import Finish, Request, Routes, Sampling, TokenIds

_MOST_ROWS = 256
"""Each running sequence has a row of logits, which the cache's budget does not cover."""
_PREFILL_TOKENS = 4096


@dataclass
class Response:
    """A sequence being sampled."""

    request: int
    sample: int
    slot: int
    stream: np.random.Generator
    limit: int
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish: Finish | None = None
    routes: Routes = ()

    @property
    def cursor(self) -> SequencePosition:
        return SequencePosition(self.slot, self.sample, len(self.tokens))


class Admission(NamedTuple):
    requests: dict[int, int]
    """The places of those whose prompts are to be prefilled, by slot."""
    started: list[Response]


def plan_capacity(
    requests: Sequence[Request], sampling: Sampling, budget: int, shared: bool
) -> CacheCapacity:
    """The most slots and rows that fit in `budget` tokens, and at least one of each."""
    prompt, new = max(len(request.prompt_ids) for request in requests), sampling.max_new_tokens
    sizes = [len(request.numbers(sampling)) for request in requests]
    if not shared:
        rows = min(max(sizes), _MOST_ROWS, budget // (prompt + new))
        return CacheCapacity(1, max(1, rows), prompt, new, max(1, rows))
    for rows in range(min(sum(sizes), _MOST_ROWS), 0, -1):
        # A group's last sequence holds the slot alone, so full rows need about twice the slots.
        slots = min(len(requests), rows, -(-2 * rows * len(sizes) // sum(sizes)))
        capacity = CacheCapacity(slots, rows, prompt, new, min(rows, max(sizes)))
        if capacity.pages * PAGE <= budget:
            return capacity
    return CacheCapacity(1, 1, prompt, new, 1)


def prefill_passes(prompts: Mapping[int, TokenIds]) -> Iterator[dict[int, TokenIds]]:
    """`prompts` in sets of bounded size, with what they have in common counted once."""
    limit = max([_PREFILL_TOKENS, *(2 * len(prompt) for prompt in prompts.values())])
    chosen: dict[int, TokenIds] = {}
    last: TokenIds = ()
    used = 0
    for slot, prompt in sorted(prompts.items(), key=lambda item: item[1]):
        used += len(prompt) - common_prefix(last, prompt)
        if used > limit:
            yield chosen
            chosen, used = {}, len(prompt)
        chosen[slot] = last = prompt
    if chosen:
        yield chosen


class Scheduler:
    """A prompt takes a slot until its last sample ends. A sample starts when a row is free."""

    def __init__(
        self, requests: Sequence[Request], sampling: Sampling, capacity: CacheCapacity, shared: bool
    ) -> None:
        self._requests, self._sampling = requests, sampling
        self._capacity = capacity
        # On the plain tier a slot's samples start together, so a large group goes in turns.
        self._waiting = deque(
            (place, numbers[first : first + turn])
            for place, numbers in enumerate(request.numbers(sampling) for request in requests)
            for turn in [len(numbers) if shared else capacity.rows]
            for first in range(0, len(numbers), turn)
        )
        self._ready: deque[Response] = deque()
        self.running: list[Response] = []

    @property
    def busy(self) -> bool:
        return bool(self._waiting or self._ready or self.running)

    def admit(self) -> Admission:
        """Fill the free rows. The new sequences go at the end of `running`."""
        room = self._capacity.rows - len(self.running)
        held = {response.slot for response in (*self.running, *self._ready)}
        free = deque(slot for slot in range(self._capacity.slots) if slot not in held)
        admitted = {}
        while self._waiting and free and len(self._ready) < room:
            (number, samples), slot = self._waiting.popleft(), free.popleft()
            request = self._requests[number]
            admitted[slot] = number
            limit = request.longest(self._sampling)
            self._ready += (
                Response(number, sample, slot, open_stream((*request.stream, sample)), limit)
                for sample in samples
            )
        started = [self._ready.popleft() for _ in range(min(room, len(self._ready)))]
        self.running += started
        return Admission(admitted, started)

    def retire(self) -> list[Response]:
        """Free the rows of the sequences that have ended, and return those."""
        ended = [response for response in self.running if response.finish]
        self.running = [response for response in self.running if not response.finish]
        return ended
