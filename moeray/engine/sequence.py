"""A request as the engine sees it, and what the engine says about it."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

from moeray.engine.sampling.sampler import Logits, Sampler, Score
from moeray.engine.speculation.ngram import NgramProposer
from moeray.errors import MoerayError
from moeray.kernels.interface import PAGE_TOKENS, Indices
from moeray.results import FinishReason


@dataclass(frozen=True)
class EngineOutput:
    """What one step added to an answer."""

    token: int | None  # None if the request only had its prompt read
    score: Score | None
    prompt_scores: list[Score]  # for every prompt token but the first, in the first update
    routing: Indices | None  # [tokens run since the last update, layers, top_k]
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far."""

    tokens: list[int]
    max_tokens: int
    sampler: Sampler
    report: Callable[[EngineOutput | MoerayError], object]  # called on the engine's thread
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    wants_routing: bool = False
    cache_salt: str = ""  # only sequences with the same one share pages
    request: object = field(default_factory=object)  # the same for all answers to one request

    num_computed_tokens: int = 0  # how many tokens have their keys and values in the cache
    num_seen_tokens: int = (
        0  # how many have been run at least once; preemption does not take this back
    )
    num_cached_tokens: int = (
        0  # how many of the prompt's came from the prefix cache, and were never run
    )
    held_logits: Logits | None = None  # of its next token, while its grammar's mask is late
    prompt_scores: list[Score] = field(default_factory=list)  # not yet reported
    routing: list[Indices] = field(default_factory=list)  # not yet reported

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.tokens)
        self.proposer = NgramProposer()
        self._hashes: list[bytes] = []

    @property
    def reusable(self) -> int:
        """How many tokens need not be run. The last gives the logits, and details need them all."""
        wants_details = self.wants_routing or self.prompt_logprobs is not None
        return min(
            len(self.tokens) - 1, self.num_seen_tokens if wants_details else len(self.tokens)
        )

    @property
    def is_decoding(self) -> bool:
        return self.num_prompt_tokens <= self.num_computed_tokens == len(self.tokens) - 1

    @property
    def unread(self) -> int:
        """How many of its tokens are not in the cache."""
        return len(self.tokens) - self.num_computed_tokens

    def skip_to(self, position: int) -> None:
        """Note that the prefix cache has given it all tokens before `position`."""
        self.num_cached_tokens += max(position - self.num_seen_tokens, 0)
        self.num_computed_tokens, self.num_seen_tokens = (
            position,
            max(self.num_seen_tokens, position),
        )

    def page_hashes(self) -> list[bytes]:
        """For each full page, a name for all the tokens up to its end."""
        for start in range(
            len(self._hashes) * PAGE_TOKENS, len(self.tokens) - PAGE_TOKENS + 1, PAGE_TOKENS
        ):
            before = self._hashes[-1] if start else sha256(self.cache_salt.encode()).digest()
            page = array("i", self.tokens[start : start + PAGE_TOKENS])
            self._hashes.append(sha256(before + page.tobytes()).digest())
        return self._hashes

    def draft(self, room: int) -> list[int]:
        """Guesses to run after its last token, if it is decoding and reports no routing."""
        if not self.is_decoding or self.wants_routing or self.held_logits is not None:
            return []
        generated = len(self.tokens) - self.num_prompt_tokens
        return self.proposer.draft(self.tokens, min(room, self.max_tokens - generated - 1))

    def finish_reason(self) -> FinishReason | None:
        generated = len(self.tokens) - self.num_prompt_tokens
        if generated and self.tokens[-1] in self.end_tokens:
            return "stop"
        return "length" if generated >= self.max_tokens else None
