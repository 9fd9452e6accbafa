"""One answer as the engine sees it, and what the engine reports about it."""

from array import array
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from hashlib import sha256

from moeray.engine.sampling.sampler import Logits, Sampler, Score
from moeray.engine.speculation.ngram import NgramProposer
from moeray.errors import MoerayError
from moeray.kernels.interface import PAGE_TOKENS, Indices
from moeray.results import FinishReason


@dataclass(frozen=True)
class EngineOutput:
    """One new token of a sequence, with the details that its request asked for."""

    token_id: int | None  # None if the request only had its prompt read
    score: Score | None
    prompt_scores: list[Score]  # in the first output: one for every prompt token but the first
    routing: Indices | None  # [tokens run since the last output, MoE layers, top_k]
    finish_reason: FinishReason | None


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far. Once it is in a scheduler, only that scheduler changes it."""

    token_ids: list[int]
    max_tokens: int
    sampler: Sampler
    on_output: Callable[[EngineOutput | MoerayError], object]  # called on the engine's thread
    end_tokens: frozenset[int] = frozenset()
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    wants_routing: bool = False
    cache_salt: str = ""  # only sequences with the same one share pages
    request_id: Hashable = field(default_factory=object)  # the same for all answers to one request

    num_computed_tokens: int = 0  # their keys and values are in the KV cache
    num_seen_tokens: int = 0  # the most that were ever computed; preemption does not lower it
    num_cached_tokens: int = 0  # of the prompt's, those that came from the prefix cache
    held_logits: Logits | None = None  # of its next token, while its grammar's mask is late
    unreported_scores: list[Score] = field(default_factory=list)
    unreported_routing: list[Indices] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.num_prompt_tokens = len(self.token_ids)
        self.proposer = NgramProposer()
        self._page_hashes: list[bytes] = []

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def num_uncomputed_tokens(self) -> int:
        return len(self.token_ids) - self.num_computed_tokens

    @property
    def num_skippable_tokens(self) -> int:
        """How many may come from the prefix cache.

        The last token has to run for its logits, and so does any whose details are still wanted.
        """
        all_but_last = len(self.token_ids) - 1
        if self.wants_routing or self.prompt_logprobs is not None:
            return min(all_but_last, self.num_seen_tokens)
        return all_but_last

    @property
    def is_decoding(self) -> bool:
        return self.num_output_tokens > 0 and self.num_uncomputed_tokens == 1

    def page_hashes(self) -> list[bytes]:
        """For each full page, a hash of all the tokens up to its end."""
        hashes = self._page_hashes
        for index in range(len(hashes), len(self.token_ids) // PAGE_TOKENS):
            previous = hashes[-1] if hashes else sha256(self.cache_salt.encode()).digest()
            page = array("i", self.token_ids[index * PAGE_TOKENS : (index + 1) * PAGE_TOKENS])
            hashes.append(sha256(previous + page.tobytes()).digest())
        return hashes

    def finish_reason(self) -> FinishReason | None:
        if self.num_output_tokens and self.token_ids[-1] in self.end_tokens:
            return "stop"
        if self.num_output_tokens >= self.max_tokens:
            return "length"
        return None
