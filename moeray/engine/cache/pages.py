"""Allocates the KV cache's pages, and keeps the prefix cache. It touches no tensors.

A full page is known by a hash of all the tokens up to its end. Sequences share such pages, and one
that nobody uses is kept until it is the oldest and its room is needed.
"""

from collections.abc import Collection, Hashable, Mapping, Sequence
from typing import TypeVar

from moeray.engine.cache.group import CacheGroup, PageTable, Window, pages_for
from moeray.kernels.interface import PAGE_TOKENS

Owner = TypeVar("Owner", bound=Hashable)


class PageAllocator:
    """The KV cache's books: a group for each window, in all of which a sequence has pages."""

    def __init__(self, sizes: Mapping[Window, int], max_evictable: int = 0) -> None:
        """`max_evictable` bounds each group's unused pages in the prefix cache. 0 turns it off."""
        self.caches_prefixes = max_evictable > 0
        self._groups = [CacheGroup(window, size, max_evictable) for window, size in sizes.items()]

    @property
    def usage(self) -> float:
        """The fraction in use of the fullest group."""
        return max(1 - group.num_available / group.size for group in self._groups)

    def is_cached(self, page_hash: bytes) -> bool:
        return any(page_hash in group.by_hash for group in self._groups)

    def reuse(self, owner: Hashable, page_hashes: Sequence[bytes], at_least: int = 0) -> int:
        """Give `owner` the longest cached prefix of these pages, and return its length in tokens.

        If that is less than `at_least`, `owner` keeps what it has, and `at_least` is returned.
        """
        count = self._longest_hit(page_hashes)
        if count * PAGE_TOKENS < at_least:
            return at_least
        for group in self._groups:
            first = group.first_visible(count * PAGE_TOKENS)
            pages = [0] * first + list(map(group.acquire_cached, page_hashes[first:count]))
            group.release(owner)
            group.tables[owner] = PageTable(pages, num_expired=first, num_hashed=count)
        return count * PAGE_TOKENS

    def could_hold(self, lengths: Mapping[Owner, int], without: Collection[Owner] = ()) -> bool:
        """Whether each owner could reach its length, if those in `without` gave up their pages."""
        return all(
            sum(group.shortfall(owner, length) for owner, length in lengths.items())
            <= group.num_available + group.num_used_only_by(without)
            for group in self._groups
        )

    def max_length(self, owner: Hashable) -> int:
        """The length that `owner` could grow to now."""
        pages = min(group.num_held(owner) + group.num_available for group in self._groups)
        return pages * PAGE_TOKENS

    def grow(self, owner: Hashable, tokens: int) -> bool:
        """Give `owner` pages for its first `tokens` positions, in every group or in none."""
        if tokens > self.max_length(owner):
            return False
        wanted = pages_for(tokens)
        for group in self._groups:
            pages = group.tables.setdefault(owner, PageTable()).pages
            pages += [group.allocate() for _ in range(wanted - len(pages))]
        return True

    def advance(self, owner: Hashable, position: int, page_hashes: Sequence[bytes]) -> None:
        """Cache the pages that are now full, and free those that no later query can see."""
        for group in self._groups:
            table = group.tables[owner]
            for index in range(table.num_hashed, min(len(page_hashes), position // PAGE_TOKENS)):
                group.cache(table.pages[index], page_hashes[index])
                table.num_hashed = index + 1
            num_expired = group.first_visible(position)
            group.free(table.pages[table.num_expired : num_expired])
            table.num_expired = num_expired

    def release(self, owner: Hashable) -> None:
        for group in self._groups:
            group.release(owner)

    def free_runs(self) -> dict[Window, list[range]]:
        """The pages that are neither in use nor in the prefix cache."""
        return {group.window: group.free_runs() for group in self._groups}

    def tables(self, owner: Hashable) -> dict[Window, list[int]]:
        return {group.window: list(group.tables[owner].pages) for group in self._groups}

    def _longest_hit(self, page_hashes: Sequence[bytes]) -> int:
        """The most pages after which each group has all that the next query would see."""
        last_miss = dict.fromkeys(self._groups, -1)
        count = 0
        for index, page_hash in enumerate(page_hashes):
            for group in self._groups:
                if page_hash not in group.by_hash:
                    last_miss[group] = index
            end = (index + 1) * PAGE_TOKENS
            if all(miss < group.first_visible(end) for group, miss in last_miss.items()):
                count = index + 1
        return count
