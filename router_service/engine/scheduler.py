"""Decides which tokens each step runs. It touches no tensors."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from moeray.kernels.interface import PAGE_TOKENS
from router_service.engine.pages import PageAllocator, Window
from router_service.engine.sequence import Sequence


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
    """First come, first served. When pages run out the newest request yields, and is recomputed."""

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
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # oldest first; only the last can be in its prefill
        self._step_tokens = step_tokens
        self._max_running = min(max_running, step_tokens)
        self._on_preemption = on_preemption
        self._speculation = speculation
        self._beside_streams = beside_streams or step_tokens

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    def add(self, sequence: Sequence) -> None:
        self.waiting.append(sequence)

    def remove(self, sequence: Sequence) -> None:
        """Forget a sequence and free its pages, if it is still here."""
        for queue in self.running, self.waiting:
            if sequence in queue:
                queue.remove(sequence)
        self.pages.release(sequence)

    def schedule(self) -> list[Chunk]:
        chunks: list[Chunk] = []
        budget = self._step_tokens
        # A lone stream has no prompt beside it, and keeps the whole budget for its draft.
        if len(self) > 1 and (streams := sum(each.is_decoding for each in self.running)):
            budget = min(budget, streams + self._beside_streams)
        while budget and (len(chunks) < len(self.running) or self._admit(chunks)):
            sequence = self.running[len(chunks)]
            end = min(len(sequence.tokens), sequence.cached + budget)
            while not self.pages.grow(sequence, end):
                if self._preempt_newest() is sequence:
                    return chunks
            # Beside other requests, guesses would take time that those could use.
            draft = sequence.draft(budget - 1) if self._speculation and len(self) == 1 else []
            if draft and not self.pages.grow(sequence, end + len(draft)):
                draft = []
            chunks.append(Chunk(sequence, sequence.cached, end, self.pages.tables(sequence), draft))
            budget -= end - sequence.cached
        return chunks

    def complete(self, chunk: Chunk) -> None:
        """Note that a chunk has run, and let its sequence go if that was its last."""
        sequence = chunk.sequence
        sequence.cached = len(sequence.tokens) - 1 if chunk.draft else chunk.end
        if sequence in self.running:
            self.pages.advance(sequence, sequence.cached, self._digests(sequence))
        if sequence.observed >= sequence.prompt_length and sequence.finish_reason():
            self.remove(sequence)

    def _admit(self, chunks: list[Chunk]) -> bool:
        """Start the next request only if all its tokens fit, or its prefill would be wasted.

        If this step's `chunks` fill the page that it needs next, it waits to share that.
        Alone it always starts, because the cache has room for any one sequence.
        """
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        sequence = self.waiting[0]
        wanted = self._digests(sequence)[: sequence.reusable // PAGE_TOKENS]
        reused = self.pages.reuse(sequence, wanted)
        page = reused // PAGE_TOKENS
        coming = page < len(wanted) and any(
            c.start < reused + PAGE_TOKENS <= c.end and c.sequence.digests()[page] == wanted[page]
            for c in chunks
        )
        if coming or (self.running and not self.pages.could_hold(sequence, len(sequence.tokens))):
            self.pages.release(sequence)
            return False
        sequence.cached = reused
        if sequence.reused is None:
            sequence.reused = reused
        self.running.append(self.waiting.popleft())
        return True

    def _digests(self, sequence: Sequence) -> list[bytes]:
        return sequence.digests() if self.pages.keeps_prefixes else []

    def _preempt_newest(self) -> Sequence:
        sequence = self.running.pop()
        self.pages.release(sequence)
        sequence.cached = 0
        self.waiting.appendleft(sequence)
        self._on_preemption()
        return sequence
