"""What passes between the phases of a step: chunks to execute, and what came of each."""

from dataclasses import dataclass, field

from moeray.engine.cache.group import Window
from moeray.engine.sampling.sampler import Logits, Score
from moeray.engine.sequence import Sequence
from moeray.errors import MoerayError
from moeray.kernels.interface import Indices


@dataclass(frozen=True, slots=True)
class Chunk:
    """The positions of one sequence that a step runs: one when decoding, many in a prefill.

    A sequence that only waits for its grammar's mask has a chunk with no rows.
    """

    sequence: Sequence
    start: int
    end: int
    page_tables: dict[Window, list[int]]
    draft: list[int]  # guesses for the positions from `end` on, which are rows like any other

    @property
    def num_rows(self) -> int:
        return self.end - self.start + len(self.draft)

    @property
    def token_ids(self) -> list[int]:
        """One for each row."""
        return self.sequence.token_ids[self.start : self.end] + self.draft

    @property
    def new_positions(self) -> range:
        """Those that run for the first time. The others are recomputed after a preemption."""
        return range(max(self.start, self.sequence.num_seen_tokens), self.end)

    @property
    def scored_positions(self) -> range:
        """Those whose logits give the logprob of the prompt's next token."""
        if self.sequence.prompt_logprobs is None:
            return range(0)
        return range(self.new_positions.start, min(self.end, self.sequence.num_prompt_tokens - 1))

    @property
    def sampled_positions(self) -> range:
        """Those whose logits may give a new token: the sequence's last, and the draft's."""
        sequence = self.sequence
        if self.start < self.end == len(sequence.token_ids) and sequence.max_tokens > 0:
            return range(self.end - 1, self.end + len(self.draft))
        return range(0)


@dataclass(slots=True)
class ChunkOutput:
    """What executing a chunk has produced. `Scheduler.update` applies it to the sequence."""

    sampled: list[tuple[int, Score | None]] = field(default_factory=list)  # the new token ids
    num_accepted: int = 0  # of the draft's tokens
    prompt_scores: list[Score] = field(default_factory=list)
    routing: Indices | None = None  # [new positions, MoE layers, top_k]
    held_logits: Logits | None = None  # of the next token, whose mask has not come yet
    error: MoerayError | None = None  # it ends the sequence, after any sampled tokens
