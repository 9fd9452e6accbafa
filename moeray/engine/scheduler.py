"""Decides which tokens each step runs, and owns the sequences' state. It touches no tensors."""

from collections import Counter
from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass
from itertools import count

import numpy as np

from moeray.engine.cache.pages import PageAllocator
from moeray.engine.chunk import Chunk, ChunkOutput
from moeray.engine.sampling.sampler import Score
from moeray.engine.sequence import EngineOutput, Sequence
from moeray.errors import MoerayError
from moeray.kernels.interface import PAGE_TOKENS

_OLDEST_PROMPT_FRACTION = 0.25  # of a step's prompt tokens, however many shorter prompts there are

ChunkEnds = dict[Sequence, int]  # for each sequence in the step being scheduled


@dataclass(frozen=True)
class SchedulerStats:
    """How full a scheduler is."""

    num_running: int = 0
    num_waiting: int = 0
    kv_cache_usage: float = 0.0


class Scheduler:
    """Divides the running places, the KV cache and each step's tokens fairly among requests.

    - A free place goes to the request that has the fewest, and then to the oldest.
    - Every decoding sequence runs in every step. Prompts get the rest of it: the oldest has a
      fixed part, so that it always moves on, and then the shortest go first.
    - When places or pages run out, the request with the most places has its newest sequence
      preempted, which is recomputed later.
    - A shorter prompt may pass one that waits for pages. Once the waiting one is the oldest of all,
      it may preempt those that passed it.

    Only `update` adds to a sequence. `schedule` changes nothing but where its computation goes on,
    when it gains pages from the prefix cache or loses them to a preemption.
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
        """`beside_streams` is the most prompt tokens in a step that also decodes."""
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

    def stats(self) -> SchedulerStats:
        return SchedulerStats(len(self.running), len(self.waiting), self.pages.usage)

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = next(self._arrivals)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence and free its pages, if it is still here."""
        self.running.pop(sequence, None)
        self.waiting.pop(sequence, None)
        self.pages.release(sequence)

    def schedule(self) -> list[Chunk]:
        """The chunks of the next step, with pages for all their rows."""
        while self.waiting and self._admit_next():
            pass
        ends: ChunkEnds = {}
        for sequence in [each for each in self.running if each.is_decoding]:
            if self._make_room(ends, sequence):
                ends[sequence] = len(sequence.token_ids)
        self._schedule_prefills(ends)
        for sequence in self.running:
            if sequence.held_logits is not None:
                ends[sequence] = sequence.num_computed_tokens
        return [self._chunk(sequence, end) for sequence, end in ends.items()]

    def update(
        self, chunks: list[Chunk], chunk_outputs: list[ChunkOutput]
    ) -> list[tuple[Sequence, EngineOutput | MoerayError]]:
        """Apply a step's results to its sequences, and return what to report for each."""
        return [
            (chunk.sequence, output)
            for chunk, chunk_output in zip(chunks, chunk_outputs, strict=True)
            if chunk.sequence in self.running  # or it was aborted during the step
            for output in self._update_sequence(chunk, chunk_output)
        ]

    def _update_sequence(
        self, chunk: Chunk, result: ChunkOutput
    ) -> list[EngineOutput | MoerayError]:
        sequence = chunk.sequence
        sequence.num_computed_tokens = chunk.end + result.num_accepted
        sequence.num_seen_tokens = max(sequence.num_seen_tokens, sequence.num_computed_tokens)
        sequence.held_logits = result.held_logits
        sequence.unreported_scores += result.prompt_scores
        if result.routing is not None:
            sequence.unreported_routing.append(result.routing)
        if chunk.draft and result.held_logits is None:  # a late mask says nothing of the draft
            sequence.proposer.record(len(chunk.draft), result.num_accepted)

        outputs = [_append(sequence, token_id, score) for token_id, score in result.sampled]
        if result.error:  # its pages may be half written, so they stay out of the prefix cache
            self.remove(sequence)
            return [*outputs, result.error]
        if sequence.max_tokens == 0 and sequence.num_uncomputed_tokens == 0:
            outputs.append(_append(sequence, None, None))

        self.pages.advance(sequence, sequence.num_computed_tokens, self._page_hashes(sequence))
        if outputs and outputs[-1].finish_reason:
            self.remove(sequence)
        return [*outputs]

    def _admit_next(self) -> bool:
        """Start the sequence whose turn it is, or else the shortest of the others."""
        places = self._places()
        first = min(self.waiting, key=lambda each: (places[each.request_id], self.waiting[each]))
        if self._admit(first):
            return True
        others = [each for each in self.waiting if each is not first]
        if not others:
            return False
        shortest = min(others, key=lambda each: (places[each.request_id], len(each.token_ids)))
        return self._admit(shortest)

    def _admit(self, sequence: Sequence) -> bool:
        """Start it if it fits, or if it does once some of those that it may preempt are gone."""
        victims = self._preemptible_by(sequence)
        if len(self.running) - len(victims) >= self._max_running:
            return False
        num_cached = self.pages.reuse(sequence, self._skippable_hashes(sequence))
        if not self._has_pages(sequence) and not self._has_pages(sequence, without=victims):
            self.pages.release(sequence)
            return False
        if len(self.running) >= self._max_running:
            self._preempt(victims.pop())
        while not self._has_pages(sequence):
            self._preempt(victims.pop())
            self._on_preemption()
        self.running[sequence] = self.waiting.pop(sequence)
        _skip_to(sequence, num_cached)
        return True

    def _has_pages(self, sequence: Sequence, without: Collection[Sequence] = ()) -> bool:
        """Whether all running prompts fit beside it. Otherwise some prefill would be wasted.

        Alone it always fits, because the cache has room for any one sequence.
        """
        lengths = {each: len(each.token_ids) for each in self.running.keys() - without}
        if not lengths:
            return True
        return self.pages.could_hold(lengths | {sequence: len(sequence.token_ids)}, without)

    def _preemptible_by(self, sequence: Sequence) -> list[Sequence]:
        """The running sequences that a waiting one may preempt."""
        if all(arrival > self.waiting[sequence] for arrival in self.running.values()):
            return self._victims()
        return self._victims(spared=self._places()[sequence.request_id] + 1)

    def _victims(self, spared: int = 0) -> list[Sequence]:
        """The running sequences but each request's `spared` oldest. The last is preempted first."""
        places: Counter[Hashable] = Counter()
        ranks = {}  # 1 for each request's oldest sequence, 2 for its next, and so on
        for sequence in sorted(self.running, key=self.running.__getitem__):
            places[sequence.request_id] += 1
            ranks[sequence] = places[sequence.request_id]
        return sorted((each for each in ranks if ranks[each] > spared), key=ranks.__getitem__)

    def _schedule_prefills(self, ends: ChunkEnds) -> None:
        prefills = [s for s in self.running if s.num_uncomputed_tokens and s not in ends]
        if not prefills:
            return
        budget = self._step_tokens - len(ends)
        if ends:
            budget = min(budget, self._beside_streams)
        tokens_left: Counter[Hashable] = Counter()
        for sequence in prefills:
            tokens_left[sequence.request_id] += sequence.num_uncomputed_tokens
        prefills.sort(key=self.running.__getitem__)

        oldest = prefills[0]
        self._catch_up(oldest)
        if self._make_room(ends, oldest):
            budget -= self._extend(ends, oldest, max(int(budget * _OLDEST_PROMPT_FRACTION), 1))
        for sequence in sorted(prefills, key=lambda each: tokens_left[each.request_id]):
            if not budget or sequence not in self.running:
                continue
            if sequence not in ends:
                self._catch_up(sequence)
                if self._is_next_page_scheduled(ends, sequence):
                    continue
            budget -= self._extend(ends, sequence, budget)

    def _catch_up(self, sequence: Sequence) -> None:
        """Skip the pages that other sequences have put into the prefix cache meanwhile."""
        hashes, position = self._skippable_hashes(sequence), sequence.num_computed_tokens
        page = position // PAGE_TOKENS
        if page < len(hashes) and self.pages.is_cached(hashes[page]):
            _skip_to(sequence, self.pages.reuse(sequence, hashes, at_least=position))

    def _is_next_page_scheduled(self, ends: ChunkEnds, sequence: Sequence) -> bool:
        """Whether this step already works on the page that it needs next, for another sequence."""
        hashes, page = self._skippable_hashes(sequence), sequence.num_computed_tokens // PAGE_TOKENS
        return page < len(hashes) and any(
            other.num_computed_tokens // PAGE_TOKENS <= page <= (end - 1) // PAGE_TOKENS
            and other.page_hashes()[page : page + 1] == [hashes[page]]
            for other, end in ends.items()
        )

    def _extend(self, ends: ChunkEnds, sequence: Sequence, budget: int) -> int:
        """Add up to `budget` tokens to its chunk, as far as pages allow. Returns how many."""
        start = ends.get(sequence, sequence.num_computed_tokens)
        end = min(len(sequence.token_ids), start + budget, self.pages.max_length(sequence))
        if end > start:
            self.pages.grow(sequence, end)
            ends[sequence] = end
        return end - start

    def _make_room(self, ends: ChunkEnds, sequence: Sequence) -> bool:
        """Preempt until its next token has a page. False if it was preempted itself."""
        while sequence in self.running:
            if self.pages.grow(sequence, sequence.num_computed_tokens + 1):
                return True
            victim = self._victims()[-1]
            self._preempt(victim)
            ends.pop(victim, None)
            self._on_preemption()
        return False

    def _chunk(self, sequence: Sequence, end: int) -> Chunk:
        draft = self._draft(sequence)
        return Chunk(
            sequence, sequence.num_computed_tokens, end, self.pages.tables(sequence), draft
        )

    def _draft(self, sequence: Sequence) -> list[int]:
        """Guesses at its next tokens, if it runs alone. They would take time from any others."""
        is_alone = len(self) == 1
        if not (self._speculation and is_alone and sequence.is_decoding) or sequence.wants_routing:
            return []
        room = min(self._step_tokens, sequence.max_tokens - sequence.num_output_tokens) - 1
        draft = sequence.proposer.propose(sequence.token_ids, room)
        if draft and self.pages.grow(sequence, len(sequence.token_ids) + len(draft)):
            return draft
        return []

    def _preempt(self, sequence: Sequence) -> None:
        self.waiting[sequence] = self.running.pop(sequence)
        self.pages.release(sequence)
        sequence.num_computed_tokens = 0
        sequence.held_logits = None  # recomputing it gives them again

    def _places(self) -> Counter[Hashable]:
        """How many running sequences each request has."""
        return Counter(sequence.request_id for sequence in self.running)

    def _page_hashes(self, sequence: Sequence) -> list[bytes]:
        return sequence.page_hashes() if self.pages.caches_prefixes else []

    def _skippable_hashes(self, sequence: Sequence) -> list[bytes]:
        return self._page_hashes(sequence)[: sequence.num_skippable_tokens // PAGE_TOKENS]


def _skip_to(sequence: Sequence, position: int) -> None:
    """Note that the prefix cache has given it all tokens before `position`."""
    sequence.num_cached_tokens += max(position - sequence.num_seen_tokens, 0)
    sequence.num_computed_tokens = position
    sequence.num_seen_tokens = max(sequence.num_seen_tokens, position)


def _append(sequence: Sequence, token_id: int | None, score: Score | None) -> EngineOutput:
    """Add a token, and hand over with it the details that have not been reported yet."""
    if token_id is not None:
        sequence.token_ids.append(token_id)
    prompt_scores, sequence.unreported_scores = sequence.unreported_scores, []
    routing_parts, sequence.unreported_routing = sequence.unreported_routing, []
    routing = np.concatenate(routing_parts) if routing_parts else None
    return EngineOutput(token_id, score, prompt_scores, routing, sequence.finish_reason())
