"""Collects the deltas of a response that is not streamed, compactly and within limits."""

from array import array
from collections.abc import Callable, Iterator
from dataclasses import replace
from io import StringIO

import numpy as np

from moeray.errors import InvalidRequest
from moeray.results import Generation, TokenLogprob
from moeray.text.request import MAX_ROUTED, GenerationRequest

MAX_WHOLE_TOKENS, MAX_WHOLE_LOGPROBS = 1 << 22, 1 << 20


class WholeAnswers:
    """A request's answers. Iterating unpacks them in order, one at a time."""

    def __init__(
        self, request: GenerationRequest, max_model_len: int, token_text: Callable[[int], str]
    ) -> None:
        self._request = request
        self._max_model_len = max_model_len
        self._token_text = token_text
        self._answers: dict[int, _Packed] = {}
        self._tokens = self._certain_tokens = self._routed = 0

    @property
    def is_large(self) -> bool:
        """Whether writing it out takes long enough to hold up the streams."""
        request = self._request
        has_logprobs = request.logprobs is not None or request.prompt_logprobs is not None
        return has_logprobs or request.routed_experts or self._tokens > 10_000

    def add(self, delta: Generation) -> None:
        if delta.index not in self._answers:
            self._answers[delta.index] = _Packed(delta)
            if delta.index % self._request.n == 0:
                self._certain_tokens += self._request.n * self._certain_length(delta.prompt_tokens)
        self._answers[delta.index].add(delta)
        self._tokens += len(delta.token_ids)
        self._routed += 0 if delta.routed_experts is None else delta.routed_experts.size
        self._check_size()

    def __iter__(self) -> Iterator[Generation]:
        return (self._answers[index].unpack(self._token_text) for index in sorted(self._answers))

    def _certain_length(self, prompt_tokens: int) -> int:
        """An answer that nothing can stop is known to be too long before it has been made."""
        request, room = self._request, self._max_model_len - prompt_tokens
        if not request.ignore_eos or request.stop or request.stop_token_ids:
            return 0
        return room if request.max_tokens is None else min(request.max_tokens, room)

    def _check_size(self) -> None:
        tokens, top = max(self._tokens, self._certain_tokens), self._request.logprobs
        for count, limit, unit in [
            (tokens, MAX_WHOLE_TOKENS, "tokens"),
            (0 if top is None else tokens * (1 + top), MAX_WHOLE_LOGPROBS, "logprobs"),
            (self._routed, MAX_ROUTED, "routed experts"),
        ]:
            if count > limit:
                raise InvalidRequest(
                    f"The answers would have more than {limit:,} {unit}, which is too many for one "
                    "response. Stream them, or lower n or max_tokens."
                )


class _Packed:
    """One answer so far. A logprob takes 8 bytes here, and over 100 as an object."""

    def __init__(self, first: Generation) -> None:
        self._first = self._last = first
        self._text, self._reasoning = StringIO(), StringIO()
        self._token_ids, self._routed = array("i"), bytearray()
        # For each token, its own entry and then its alternatives.
        self._scored_ids, self._logprobs = array("i"), array("f")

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
                self._scored_ids.append(entry.token_id)
                self._logprobs.append(entry.logprob)

    def unpack(self, token_text: Callable[[int], str]) -> Generation:
        ids, routed = self._scored_ids, self._first.routed_experts
        entries = list(map(TokenLogprob, ids, map(token_text, ids), self._logprobs))
        width = len(entries) // len(self._token_ids) if entries else 1
        if routed is not None:
            routed = np.frombuffer(self._routed, routed.dtype).reshape(-1, *routed.shape[1:])
        return replace(
            self._first,
            text=self._text.getvalue(),
            reasoning=self._reasoning.getvalue(),
            token_ids=self._token_ids.tolist(),
            logprobs=[
                replace(entries[start], top=tuple(entries[start + 1 : start + width]))
                for start in range(0, len(entries), width)
            ],
            routed_experts=routed,
            finish_reason=self._last.finish_reason,
            tool_calls=self._last.tool_calls,
        )
