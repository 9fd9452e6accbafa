"""The pages of the layers that have the same attention window."""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable
from dataclasses import dataclass, field

from moeray.kernels.interface import PAGE_TOKENS

Window = int | None  # how many positions a query sees; None is all of them


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass
class PageTable:
    """One sequence's pages in one group."""

    pages: list[int] = field(default_factory=list)  # one for each PAGE_TOKENS positions
    num_expired: int = 0  # the first ones, which have left the window and have been freed
    num_hashed: int = 0  # the first ones, which have been offered to the prefix cache

    @property
    def live_pages(self) -> list[int]:
        return self.pages[self.num_expired :]


class CacheGroup:
    """A pool of pages. Each is in use, or free, or evictable: unused, but in the prefix cache."""

    def __init__(self, window: Window, size: int, max_evictable: int) -> None:
        self.window = window
        self.size = size
        self.tables: dict[Hashable, PageTable] = {}
        self.by_hash: dict[bytes, int] = {}
        self._max_evictable = max_evictable
        self._free = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._evictable: OrderedDict[int, None] = OrderedDict()  # the oldest first
        self._hashes: dict[int, bytes] = {}
        self._ref_counts: Counter[int] = Counter()

    @property
    def num_available(self) -> int:
        return len(self._free) + len(self._evictable)

    def num_held(self, owner: Hashable) -> int:
        return len(self.tables[owner].pages) if owner in self.tables else 0

    def shortfall(self, owner: Hashable, tokens: int) -> int:
        """How many more pages `owner` needs at once on its way to this length."""
        wanted, table = pages_for(tokens), self.tables[owner]
        if self.window:  # which can begin in the middle of a page
            wanted = min(wanted, table.num_expired + pages_for(self.window) + 1)
        return max(wanted - len(table.pages), 0)

    def num_used_only_by(self, owners: Collection[Hashable]) -> int:
        uses = Counter(page for owner in owners for page in self.tables[owner].live_pages)
        return sum(count == self._ref_counts[page] for page, count in uses.items())

    def first_visible(self, position: int) -> int:
        """The index of the first page that a query at `position` sees."""
        if self.window is None:
            return 0
        return max(0, position + 1 - self.window) // PAGE_TOKENS

    def allocate(self) -> int:
        page = self._free.pop() if self._free else self._evict()
        self._ref_counts[page] += 1
        return page

    def acquire_cached(self, page_hash: bytes) -> int:
        page = self.by_hash[page_hash]
        self._evictable.pop(page, None)
        self._ref_counts[page] += 1
        return page

    def cache(self, page: int, page_hash: bytes) -> None:
        """Put a full page into the prefix cache, unless that has one with the same tokens."""
        if self._max_evictable and page_hash not in self.by_hash:
            self.by_hash[page_hash] = page
            self._hashes[page] = page_hash

    def free(self, pages: list[int]) -> None:
        """The last is evicted first, because it is of no use without those before it."""
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if not self._ref_counts[page]:
                del self._ref_counts[page]
                if page in self._hashes:
                    self._evictable[page] = None
                else:
                    self._free.append(page)
        while len(self._evictable) > self._max_evictable:
            self._free.append(self._evict())

    def release(self, owner: Hashable) -> None:
        if table := self.tables.pop(owner, None):
            self.free(table.live_pages)

    def free_runs(self) -> list[range]:
        """The free pages. The lowest are then allocated first, so those in use stay together."""
        self._free.sort(reverse=True)
        runs: list[range] = []
        for page in reversed(self._free):
            if runs and runs[-1].stop == page:
                runs[-1] = range(runs[-1].start, page + 1)
            else:
                runs.append(range(page, page + 1))
        return runs

    def _evict(self) -> int:
        page, _ = self._evictable.popitem(last=False)
        del self.by_hash[self._hashes.pop(page)]
        return page
