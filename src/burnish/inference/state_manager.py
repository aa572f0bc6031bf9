"""The allocator of a hybrid model's state slots, and the prefix cache of those states.

A mixer's state cannot be rolled back to an earlier token, as a KV cache can. So a prefix can be
reused only where a *snapshot* of the state was kept.
"""

import heapq
from collections import OrderedDict

from burnish.model.state_cache import NO_STATE


class StateManager:
    """Allocates the slots 1 to `capacity`. Each is free, a running sequence's, or a snapshot.

    Snapshots are evicted when no slot is free, the least recently used first. Those that the
    current pass reads or writes are pinned until `unpin`.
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
        """Return a slot. One must be `available`."""
        if not self._free and self.highest_slot < self.capacity:
            self.highest_slot += 1
            return self.highest_slot
        if not self._free:
            self._evict()
        return heapq.heappop(self._free)

    def free(self, slot: int) -> None:
        heapq.heappush(self._free, slot)

    def match(self, tokens: list[int]) -> tuple[int, int]:
        """Return the length and the slot of the longest snapshot of a prefix of `tokens`."""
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
        """Evict until at most this many snapshots are left. None may be pinned."""
        while len(self._snapshots) > snapshots:
            self._evict()

    def _evict(self) -> None:
        slot = next(slot for slot in self._snapshots if slot not in self._pinned)
        del self._snapshots[slot]
        self.free(slot)
