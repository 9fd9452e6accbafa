"""Collects the deltas of a response that is not streamed, compactly and within limits."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from io import StringIO

import numpy as np

from moeray.errors import InvalidRequest
from moeray.results import Generation, TokenLogprob
from moeray.text.request import MAX_ROUTED, GenerationRequest

MAX_WHOLE_TOKENS = 1 << 22
MAX_WHOLE_LOGPROBS = 1 << 20
_LARGE_TOKENS = 10_000


class WholeAnswers:
    """The answers of a request that is not streamed. Iterating unpacks them one at a time."""

    def __init__(
        self, request: GenerationRequest, max_model_len: int, token_text: Callable[[int], str]
    ) -> None:
        self._request = request
        self._max_model_len = max_model_len
        self._token_text = token_text
        self._answers: dict[int, _PackedAnswer] = {}
        self._num_tokens = 0
        self._num_certain_tokens = 0
        self._num_routed = 0

    @property
    def is_large(self) -> bool:
        """Whether writing it out takes long enough to hold up the streams."""
        request = self._request
        has_logprobs = request.logprobs is not None or request.prompt_logprobs is not None
        return has_logprobs or request.routed_experts or self._num_tokens > _LARGE_TOKENS

    def add(self, delta: Generation) -> None:
        if delta.index not in self._answers:
            self._answers[delta.index] = _PackedAnswer(delta)
            if delta.index % self._request.n == 0:
                self._num_certain_tokens += self._request.n * self._certain_length(
                    delta.prompt_tokens
                )
        self._answers[delta.index].add(delta)
        self._num_tokens += len(delta.token_ids)
        if delta.routed_experts is not None:
            self._num_routed += delta.routed_experts.size
        self._check_size()

    def __iter__(self) -> Iterator[Generation]:
        return (self._answers[index].unpack(self._token_text) for index in sorted(self._answers))

    def _certain_length(self, prompt_tokens: int) -> int:
        """Returns the length of an answer that nothing can stop early, and 0 for any other.

        Such a request can be refused as too large before its tokens are generated.
        """
        request = self._request
        room = self._max_model_len - prompt_tokens
        if not request.ignore_eos or request.stop or request.stop_token_ids:
            return 0
        return room if request.max_tokens is None else min(request.max_tokens, room)

    def _check_size(self) -> None:
        tokens = max(self._num_tokens, self._num_certain_tokens)
        logprobs = 0
        if self._request.logprobs is not None:
            logprobs = tokens * (1 + self._request.logprobs)
        for count, limit, unit in [
            (tokens, MAX_WHOLE_TOKENS, "tokens"),
            (logprobs, MAX_WHOLE_LOGPROBS, "logprobs"),
            (self._num_routed, MAX_ROUTED, "routed experts"),
        ]:
            if count > limit:
                raise InvalidRequest(
                    f"The answers would have more than {limit:,} {unit}, which is too many for one "
                    "response. Stream them, or lower n or max_tokens."
                )


class _PackedAnswer:
    """One answer so far, in arrays. A logprob takes 8 bytes here, and over 100 as an object."""

    def __init__(self, first: Generation) -> None:
        self._first = first
        self._last = first
        self._text = StringIO()
        self._reasoning = StringIO()
        self._token_ids = array("i")
        self._routed = bytearray()
        # For each token, its own entry and then its alternatives.
        self._logprob_ids = array("i")
        self._logprobs = array("f")

    def add(self, delta: Generation) -> None:
        self._last = delta
        self._text.write(delta.text)
        self._reasoning.write(delta.reasoning)
        self._token_ids.extend(delta.token_ids)
        if delta.routed_experts is not None:
            self._routed += delta.routed_experts.tobytes()
        for chosen in delta.logprobs:
            for entry in chosen, *chosen.top:
                assert entry.logprob is not None  # only a prompt's first token has none
                self._logprob_ids.append(entry.token_id)
                self._logprobs.append(entry.logprob)

    def unpack(self, token_text: Callable[[int], str]) -> Generation:
        ids = self._logprob_ids
        entries = list(map(TokenLogprob, ids, map(token_text, ids), self._logprobs))
        entries_per_token = len(entries) // len(self._token_ids) if entries else 1
        routed = self._first.routed_experts
        if routed is not None:
            routed = np.frombuffer(self._routed, routed.dtype).reshape(-1, *routed.shape[1:])
        return replace(
            self._first,
            text=self._text.getvalue(),
            reasoning=self._reasoning.getvalue(),
            token_ids=self._token_ids.tolist(),
            logprobs=[
                replace(entries[start], top=tuple(entries[start + 1 : start + entries_per_token]))
                for start in range(0, len(entries), entries_per_token)
            ],
            routed_experts=routed,
            finish_reason=self._last.finish_reason,
            tool_calls=self._last.tool_calls,
        )
