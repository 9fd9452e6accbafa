"""Keeps the books of the KV cache, and with them the prefix cache. It touches no tensors.

A full page is named by a digest of all the tokens up to its end. Sequences share named pages, and
one that nobody uses is kept, until it is the oldest and its room is needed.
"""

from collections import Counter, OrderedDict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import TypeVar

from moeray.kernels.interface import PAGE_TOKENS

Window = int | None
Owner = TypeVar("Owner", bound=Hashable)


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE_TOKENS)


@dataclass
class _Holding:
    pages: list[int] = field(default_factory=list)  # one for each PAGE_TOKENS positions
    expired: int = 0  # how many of them have left the window, and have been given back
    named: int = 0  # how many of them have been offered to the prefix cache


class _Group:
    """The pages of the layers that share a window."""

    def __init__(self, window: Window, size: int, most_kept: int) -> None:
        self.window = window
        self.size = size
        self.holdings: dict[Hashable, _Holding] = {}
        self.by_hash: dict[bytes, int] = {}
        self._most_kept = most_kept
        self._free = list(reversed(range(size)))  # a stack, so that few pages are ever touched
        self._kept: OrderedDict[int, None] = OrderedDict()  # named but unused, oldest first
        self._hashes: dict[int, bytes] = {}
        self._users: Counter[int] = Counter()

    @property
    def available(self) -> int:
        return len(self._free) + len(self._kept)

    def held(self, owner: Hashable) -> int:
        return len(self.holdings[owner].pages) if owner in self.holdings else 0

    def shortfall(self, owner: Hashable, tokens: int) -> int:
        """How many more pages `owner` needs at once on its way to this length."""
        wanted, holding = pages_for(tokens), self.holdings[owner]
        if self.window:  # which can begin in the middle of a page
            wanted = min(wanted, holding.expired + pages_for(self.window) + 1)
        return max(wanted - len(holding.pages), 0)

    def used_only_by(self, owners: Collection[Hashable]) -> int:
        holdings = (self.holdings[owner] for owner in owners)
        uses = Counter(page for holding in holdings for page in holding.pages[holding.expired :])
        return sum(count == self._users[page] for page, count in uses.items())

    def first_seen(self, position: int) -> int:
        """The first page that a query at `position` sees."""
        return max(0, position + 1 - self.window) // PAGE_TOKENS if self.window else 0

    def take(self, page_hash: bytes | None = None) -> int:
        """The page of that name, or else a blank one."""
        if page_hash is not None:
            self._kept.pop(page := self.by_hash[page_hash], None)
        else:
            page = self._free.pop() if self._free else self._evict()
        self._users[page] += 1
        return page

    def name(self, page: int, page_hash: bytes) -> None:
        if self._most_kept and page_hash not in self.by_hash:
            self.by_hash[page_hash], self._hashes[page] = page, page_hash

    def give_back(self, pages: list[int]) -> None:
        """The last goes first, because it is of no use without those before it."""
        for page in reversed(pages):
            self._users[page] -= 1
            if not self._users[page]:
                del self._users[page]
                if page in self._hashes:
                    self._kept[page] = None
                else:
                    self._free.append(page)
        while len(self._kept) > self._most_kept:
            self._free.append(self._evict())

    def release(self, owner: Hashable) -> None:
        if holding := self.holdings.pop(owner, None):
            self.give_back(holding.pages[holding.expired :])

    def blank_runs(self) -> list[range]:
        """Also puts the lowest on top, so that those in use stay close together."""
        self._free.sort(reverse=True)
        runs = groupby(enumerate(reversed(self._free)), lambda pair: pair[1] - pair[0])
        return [range(run[0][1], run[-1][1] + 1) for run in (list(pairs) for _, pairs in runs)]

    def _evict(self) -> int:
        page, _ = self._kept.popitem(last=False)
        del self.by_hash[self._hashes.pop(page)]
        return page


class PageAllocator:
    def __init__(self, sizes: Mapping[Window, int], most_kept: int = 0) -> None:
        """`most_kept` bounds each group's unused pages in the prefix cache. 0 turns it off."""
        self.keeps_prefixes = most_kept > 0
        self._groups = [_Group(window, size, most_kept) for window, size in sizes.items()]

    @property
    def usage(self) -> float:
        """The share in use of the fullest group."""
        return max((1 - group.available / group.size for group in self._groups), default=0.0)

    def knows(self, page_hash: bytes) -> bool:
        return any(page_hash in group.by_hash for group in self._groups)

    def reuse(self, owner: Hashable, page_hashes: Sequence[bytes], at_least: int = 0) -> int:
        """Move `owner` to the end of the longest known prefix of these pages, and return that.

        If the prefix has fewer than `at_least` tokens, it stays where it is, and that is returned.
        """
        missed = [-1] * len(self._groups)  # the latest page that each group lacks
        count = 0
        for index, page_hash in enumerate(page_hashes):
            missed = [
                m if page_hash in g.by_hash else index
                for m, g in zip(missed, self._groups, strict=True)
            ]
            end = (index + 1) * PAGE_TOKENS
            if all(
                m < group.first_seen(end) for m, group in zip(missed, self._groups, strict=True)
            ):
                count = index + 1
        if count * PAGE_TOKENS < at_least:
            return at_least
        for group in self._groups:
            first = group.first_seen(count * PAGE_TOKENS)
            pages = [0] * first + [group.take(page_hash) for page_hash in page_hashes[first:count]]
            group.release(owner)
            group.holdings[owner] = _Holding(pages, first, count)
        return count * PAGE_TOKENS

    def could_hold(self, lengths: Mapping[Owner, int], without: Collection[Owner] = ()) -> bool:
        """Whether each owner could reach its length, if those in `without` gave up their pages."""
        return all(
            sum(group.shortfall(*each) for each in lengths.items())
            <= group.available + group.used_only_by(without)
            for group in self._groups
        )

    def reach(self, owner: Hashable) -> int:
        """The length that `owner` could grow to now."""
        return PAGE_TOKENS * min(group.held(owner) + group.available for group in self._groups)

    def grow(self, owner: Hashable, tokens: int) -> bool:
        """Give `owner` pages for its first `tokens` positions, in every group or in none."""
        if tokens > self.reach(owner):
            return False
        wanted = pages_for(tokens)
        for group in self._groups:
            pages = group.holdings.setdefault(owner, _Holding()).pages
            pages += [group.take() for _ in range(wanted - len(pages))]
        return True

    def advance(self, owner: Hashable, position: int, page_hashes: Sequence[bytes]) -> None:
        """Name the pages that are now full, and give back those that no later query can see."""
        for group in self._groups:
            holding = group.holdings[owner]
            for index in range(holding.named, min(len(page_hashes), position // PAGE_TOKENS)):
                group.name(holding.pages[index], page_hashes[index])
                holding.named = index + 1
            expired = group.first_seen(position)
            group.give_back(holding.pages[holding.expired : expired])
            holding.expired = expired

    def release(self, owner: Hashable) -> None:
        for group in self._groups:
            group.release(owner)

    def blank_runs(self) -> dict[Window, list[range]]:
        """The pages that are neither used nor kept."""
        return {group.window: group.blank_runs() for group in self._groups}

    def tables(self, owner: Hashable) -> dict[Window, list[int]]:
        return {group.window: list(group.holdings[owner].pages) for group in self._groups}
