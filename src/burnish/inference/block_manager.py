"""The KV cache's allocator. It hands out pages (blocks, in vLLM's terms) as sequences grow."""

import heapq
from collections import Counter
from collections.abc import Iterable

from burnish.inference.prefix_cache import PrefixCache


class BlockManager:
    """Allocates the pages 1 to `capacity`, and counts the sequences that use each.

    A page is *used* by running sequences, or *idle* in the prefix cache, or free. Idle pages count
    as available, and are evicted when no free one is left.
    """

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.prefix_cache = PrefixCache()
        self.highest_page = 0
        """The highest page that has ever been allocated. Higher pages need no memory yet."""
        self._users: Counter[int] = Counter()
        self._free: list[int] = []

    @property
    def used(self) -> int:
        return len(self._users)

    @property
    def idle(self) -> int:
        return self.highest_page - self.used - len(self._free)

    @property
    def available(self) -> int:
        return self.capacity - self.used

    def count_idle(self, pages: Iterable[int]) -> int:
        """Count how many of the cached `pages` no sequence is using.

        Retaining `pages` would lower `available` by this number.
        """
        return sum(page not in self._users for page in pages)

    def allocate(self, count: int) -> list[int]:
        """Allocate `count` pages for one sequence. `count` must not exceed `available`."""
        pages = []
        for _ in range(count):
            if not self._free and self.highest_page < self.capacity:
                self.highest_page += 1
                self._free.append(self.highest_page)
            while not self._free:
                self._free_if_unreferenced(self.prefix_cache.evict())
            pages.append(heapq.heappop(self._free))
            self._users[pages[-1]] = 1
        return pages

    def retain(self, pages: Iterable[int]) -> None:
        """Increment the reference counts of these pages, which are already used or cached."""
        self._users.update(pages)

    def release(self, pages: Iterable[int]) -> None:
        """Decrement the reference counts of these pages, and free any unused, uncached page."""
        for page in pages:
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                self._free_if_unreferenced(page)

    def trim(self, idle: int) -> None:
        """Evict from the prefix cache until at most this many pages are idle."""
        while self.idle > idle:
            self._free_if_unreferenced(self.prefix_cache.evict())

    def _free_if_unreferenced(self, page: int) -> None:
        if page not in self._users and page not in self.prefix_cache:
            heapq.heappush(self._free, page)
