"""Allocates slots for a hybrid model's recurrent states, and caches the states of prefixes.

Unlike a KV cache, a recurrent layer's state cannot be rolled back to an earlier token. So a prefix
can be reused only where a copy of the state, a *snapshot*, was kept.
"""

import heapq
from collections import OrderedDict

from burnish.model.state_cache import NO_STATE


class StateManager:
    """Allocates the slots 1 to `capacity`, each of which can hold one recurrent state.

    A slot is free, or holds a running sequence's state, or holds a snapshot. When no slot is free,
    the least recently used snapshot is evicted. Snapshots that the current pass reads or writes are
    pinned, which protects them from eviction until `unpin`.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.highest_slot = 0
        """The highest slot that has ever been allocated. Higher slots need no memory yet."""
        self._free: list[int] = []
        self._snapshots: OrderedDict[int, list[int]] = OrderedDict()
        """Maps each snapshot's slot to the tokens that led to its state, least recently used
        first."""
        self._pinned: set[int] = set()

    @property
    def available(self) -> int:
        unused = self.capacity - self.highest_slot + len(self._free)
        return unused + len(self._snapshots) - len(self._pinned)

    def allocate(self) -> int:
        """Allocate a slot, evicting a snapshot if needed. `available` must be at least 1."""
        if not self._free and self.highest_slot < self.capacity:
            self.highest_slot += 1
            return self.highest_slot
        if not self._free:
            self._evict()
        return heapq.heappop(self._free)

    def free(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """Find the longest prefix of `tokens` that has a snapshot.

        Returns the prefix's length and the snapshot's slot, or (0, `NO_STATE`) if there is none.
        """
        length, found = 0, NO_STATE
        for slot, seen in self._snapshots.items():
            size = len(seen)
            # Comparing the last token first avoids copying most of the prefixes.
            may_match = length < size <= len(tokens) and seen[-1] == tokens[size - 1]
            if may_match and seen == tokens[:size]:
                length, found = size, slot
        return length, found

    def add_snapshot(self, slot: int, tokens: list[int]) -> None:
        """Register an allocated slot as a snapshot of the state after `tokens`."""
        self._snapshots[slot] = tokens

    def pin(self, slot: int) -> None:
        """Protect a snapshot during the current pass, and mark it as recently used."""
        self._snapshots.move_to_end(slot)
        self._pinned.add(slot)

    def unpin(self) -> None:
        self._pinned.clear()

    def trim(self, snapshots: int) -> None:
        """Evict snapshots until at most `snapshots` are left. Call it only when none is pinned."""
        while len(self._snapshots) > snapshots:
            self._evict()

    def _evict(self) -> None:
        slot = next(slot for slot in self._snapshots if slot not in self._pinned)
        del self._snapshots[slot]
        self.free(slot)
