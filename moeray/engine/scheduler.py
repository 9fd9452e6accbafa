"""Decides which tokens each step runs. It touches no tensors."""

from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from itertools import count

from moeray.engine.cache.pages import PageAllocator, Window
from moeray.engine.sequence import Sequence
from moeray.kernels.interface import PAGE_TOKENS

_OLDEST_PROMPTS_SHARE = 0.25  # of a step's prompt tokens, however many shorter prompts there are

Ends = dict[Sequence, int]  # for each sequence in the step being planned, where its chunk ends


@dataclass(frozen=True)
class Chunk:
    """The positions of one sequence that a step runs: one when decoding, many in a prefill."""

    sequence: Sequence
    start: int
    end: int
    pages: dict[Window, list[int]]
    draft: list[int] = field(default_factory=list)  # guesses for the positions from `end` on

    @property
    def rows(self) -> int:
        return self.end - self.start + len(self.draft)


class Scheduler:
    """Shares the running places, the KV cache and each step's tokens fairly among requests.

    - A free place goes to the request that has the fewest, and then to the oldest.
    - Every decoding sequence runs in every step. Prompts share the rest of it: the oldest gets a
      fixed part, so that it always moves on, and then the shortest go first.
    - When places or pages run out, the request with the most places gives up its newest sequence,
      which is recomputed later.
    - A shorter prompt may pass one that waits for pages. Once the waiting one is the oldest of all,
      those that passed it give way.
    """

    def __init__(
        self,
        pages: PageAllocator,
        step_tokens: int,
        max_running: int,
        on_preemption: Callable[[], None] = lambda: None,
        speculation: bool = False,
        beside_streams: int | None = None,
    ) -> None:
        """`beside_streams` is the most prompt tokens in a step that some stream waits for."""
        self.pages = pages
        # Each sequence has its number in the order of arrival.
        self.waiting: dict[Sequence, int] = {}
        self.running: dict[Sequence, int] = {}
        self._arrivals = count()
        self._step_tokens = step_tokens
        self._max_running = min(max_running, step_tokens)
        self._on_preemption = on_preemption
        self._speculation = speculation
        self._beside_streams = beside_streams or step_tokens

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def __contains__(self, sequence: Sequence) -> bool:
        return sequence in self.running or sequence in self.waiting

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = next(self._arrivals)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence and free its pages, if it is still here."""
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)
        self.pages.release(sequence)

    def schedule(self) -> list[Chunk]:
        while self.waiting and self._admit_next():
            pass
        ends: Ends = {}
        for sequence in [each for each in self.running if each.is_decoding]:
            if self._make_room(ends, sequence):
                ends[sequence] = len(sequence.tokens)
        self._plan_prefills(ends)
        return [self._chunk(sequence, end) for sequence, end in ends.items()]

    def complete(self, chunk: Chunk) -> None:
        """Note that a chunk has run, and let its sequence go if that was its last."""
        sequence = chunk.sequence
        sequence.num_computed_tokens = sequence.num_seen_tokens if chunk.draft else chunk.end
        if sequence in self.running:
            self.pages.advance(sequence, sequence.num_computed_tokens, self._hashes(sequence))
        if sequence.num_seen_tokens >= sequence.num_prompt_tokens and sequence.finish_reason():
            self.remove(sequence)

    def _admit_next(self) -> bool:
        """Start the sequence whose turn it is, or else the shortest of the others."""
        places = self._places()
        first = min(self.waiting, key=lambda each: (places[each.request], self.waiting[each]))
        if self._admit(first):
            return True
        others = (each for each in self.waiting if each is not first)
        shortest = min(others, key=lambda s: (places[s.request], len(s.tokens)), default=None)
        return shortest is not None and self._admit(shortest)

    def _admit(self, sequence: Sequence) -> bool:
        """Start it if it fits, or if it does once some of those that must give way to it have."""
        giving_way = self._giving_way_to(sequence)
        if len(self.running) - len(giving_way) >= self._max_running:
            return False
        num_cached_tokens = self.pages.reuse(sequence, self._reusable_digests(sequence))
        if not self._has_pages(sequence) and not self._has_pages(sequence, without=giving_way):
            self.pages.release(sequence)
            return False
        if len(self.running) >= self._max_running:
            self._preempt(giving_way.pop())
        while not self._has_pages(sequence):
            self._preempt(giving_way.pop())
            self._on_preemption()
        self.running[sequence] = self.waiting.pop(sequence)
        sequence.skip_to(num_cached_tokens)
        return True

    def _has_pages(self, sequence: Sequence, without: Collection[Sequence] = ()) -> bool:
        """Whether all running prompts fit beside it. Otherwise some prefill would be wasted.

        Alone it always fits, because the cache has room for any one sequence.
        """
        lengths = {each: len(each.tokens) for each in self.running.keys() - without}
        if not lengths:
            return True
        return self.pages.could_hold(lengths | {sequence: len(sequence.tokens)}, without)

    def _giving_way_to(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences that it may preempt. The last of them goes first."""
        places: Counter[object] = Counter()
        place_numbers = {}  # 1 for each request's oldest sequence, 2 for its next, and so on
        for each in sorted(self.running, key=self.running.__getitem__):
            places[each.request] += 1
            place_numbers[each] = places[each.request]
        is_oldest = all(arrival > self.waiting[sequence] for arrival in self.running.values())
        kept = 0 if is_oldest else places[sequence.request] + 1
        surplus = (each for each, number in place_numbers.items() if number > kept)
        return sorted(surplus, key=place_numbers.__getitem__)

    def _plan_prefills(self, ends: Ends) -> None:
        prefills = [each for each in self.running if each.unread and each not in ends]
        if not prefills:
            return
        budget = self._step_tokens - len(ends)
        if ends:
            budget = min(budget, self._beside_streams)
        unread: Counter[object] = Counter()
        for sequence in prefills:
            unread[sequence.request] += sequence.unread
        prefills.sort(key=self.running.__getitem__)

        oldest = prefills[0]
        self._catch_up(oldest)
        if self._make_room(ends, oldest):
            budget -= self._extend(ends, oldest, max(int(budget * _OLDEST_PROMPTS_SHARE), 1))
        for sequence in sorted(prefills, key=lambda each: unread[each.request]):
            if not budget or sequence not in self.running:
                continue
            if sequence not in ends:
                self._catch_up(sequence)
                if self._shares_next_page(ends, sequence):
                    continue
            budget -= self._extend(ends, sequence, budget)

    def _catch_up(self, sequence: Sequence) -> None:
        """Skip the pages that other sequences have put into the prefix cache meanwhile."""
        wanted, page = self._reusable_digests(sequence), sequence.num_computed_tokens // PAGE_TOKENS
        if page < len(wanted) and self.pages.knows(wanted[page]):
            sequence.skip_to(
                self.pages.reuse(sequence, wanted, at_least=sequence.num_computed_tokens)
            )

    def _shares_next_page(self, ends: Ends, sequence: Sequence) -> bool:
        """Whether this step already works on the page that it needs next, for another sequence."""
        wanted, page = self._reusable_digests(sequence), sequence.num_computed_tokens // PAGE_TOKENS
        return page < len(wanted) and any(
            other.num_computed_tokens // PAGE_TOKENS <= page <= (end - 1) // PAGE_TOKENS
            and other.page_hashes()[page : page + 1] == [wanted[page]]
            for other, end in ends.items()
        )

    def _extend(self, ends: Ends, sequence: Sequence, budget: int) -> int:
        """Add up to `budget` tokens to its chunk, as far as pages allow. Returns how many."""
        start = ends.get(sequence, sequence.num_computed_tokens)
        end = min(len(sequence.tokens), start + budget, self.pages.reach(sequence))
        if end > start:
            self.pages.grow(sequence, end)
            ends[sequence] = end
        return end - start

    def _make_room(self, ends: Ends, sequence: Sequence) -> bool:
        """Preempt until its next token has a page. False if it had to give way itself."""
        while sequence in self.running:
            if self.pages.grow(sequence, sequence.num_computed_tokens + 1):
                return True
            places = self._places()
            newest = max(self.running, key=lambda each: (places[each.request], self.running[each]))
            self._preempt(newest)
            ends.pop(newest, None)
            self._on_preemption()
        return False

    def _chunk(self, sequence: Sequence, end: int) -> Chunk:
        # Beside other requests, guesses would take time that those could use.
        may_guess = self._speculation and len(self) == 1
        draft = sequence.draft(self._step_tokens - 1) if may_guess else []
        if draft and not self.pages.grow(sequence, end + len(draft)):
            draft = []
        return Chunk(
            sequence, sequence.num_computed_tokens, end, self.pages.tables(sequence), draft
        )

    def _preempt(self, sequence: Sequence) -> None:
        self.waiting[sequence] = self.running.pop(sequence)
        self.pages.release(sequence)
        sequence.num_computed_tokens = 0

    def _places(self) -> Counter[object]:
        return Counter(sequence.request for sequence in self.running)

    def _hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.page_hashes() if self.pages.keeps_prefixes else []

    def _reusable_digests(self, sequence: Sequence) -> list[bytes]:
        return self._hashes(sequence)[: sequence.reusable // PAGE_TOKENS]
