"""A request as the engine sees it, and what the engine says about it."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from hashlib import sha256

from moeray.engine.sampling.sampler import Logits, Sampler, Score
from moeray.engine.speculation.ngram import Drafter
from moeray.errors import MoerayError
from moeray.kernels.interface import PAGE_TOKENS, Indices
from moeray.results import FinishReason


@dataclass(frozen=True)
class Update:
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
    report: Callable[[Update | MoerayError], object]  # called on the engine's thread
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    wants_routing: bool = False
    salt: str = ""  # only sequences with the same one share pages
    request: object = field(default_factory=object)  # the same for all answers to one request

    cached: int = 0  # how many tokens have their keys and values in the cache
    observed: int = 0  # how many have been run at least once; preemption does not take this back
    reused: int = 0  # how many of the prompt's came from the prefix cache, and were never run
    held_logits: Logits | None = None  # of its next token, while its grammar's mask is late
    prompt_scores: list[Score] = field(default_factory=list)  # not yet reported
    routing: list[Indices] = field(default_factory=list)  # not yet reported

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)
        self.drafter = Drafter()
        self._digests: list[bytes] = []

    @property
    def reusable(self) -> int:
        """How many tokens need not be run. The last gives the logits, and details need them all."""
        wants_details = self.wants_routing or self.prompt_logprobs is not None
        return min(len(self.tokens) - 1, self.observed if wants_details else len(self.tokens))

    @property
    def is_decoding(self) -> bool:
        return self.prompt_length <= self.cached == len(self.tokens) - 1

    @property
    def unread(self) -> int:
        """How many of its tokens are not in the cache."""
        return len(self.tokens) - self.cached

    def skip_to(self, position: int) -> None:
        """Note that the prefix cache has given it all tokens before `position`."""
        self.reused += max(position - self.observed, 0)
        self.cached, self.observed = position, max(self.observed, position)

    def digests(self) -> list[bytes]:
        """For each full page, a name for all the tokens up to its end."""
        for start in range(
            len(self._digests) * PAGE_TOKENS, len(self.tokens) - PAGE_TOKENS + 1, PAGE_TOKENS
        ):
            before = self._digests[-1] if start else sha256(self.salt.encode()).digest()
            page = array("i", self.tokens[start : start + PAGE_TOKENS])
            self._digests.append(sha256(before + page.tobytes()).digest())
        return self._digests

    def draft(self, room: int) -> list[int]:
        """Guesses to run after its last token, if it is decoding and reports no routing."""
        if not self.is_decoding or self.wants_routing or self.held_logits is not None:
            return []
        generated = len(self.tokens) - self.prompt_length
        return self.drafter.draft(self.tokens, min(room, self.max_tokens - generated - 1))

    def finish_reason(self) -> FinishReason | None:
        generated = len(self.tokens) - self.prompt_length
        if generated and self.tokens[-1] in self.end_tokens:
            return "stop"
        return "length" if generated >= self.max_tokens else None
