"""Holds an answer to a grammar, after any reasoning that the model does first."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from moeray.errors import InvalidRequest
from moeray.grammar.matcher import Matcher

Phase = Literal["may reason", "must reason", "reasoning", "answering", "calling"]


class Constraint:
    """The tokens that one sequence may have next, under its request's grammar.

    Reasoning is free, but once the model begins `opening` or `closing` it has to finish that
    marker. In place of the answer it may start a tool call with one of `call_tokens`, which is
    free too.
    """

    def __init__(
        self,
        matcher: Matcher,
        answer: int,
        end_tokens: Collection[int],
        call_tokens: Collection[int] = (),
        phase: Phase = "answering",
        opening: Sequence[int] = (),
        closing: Sequence[int] = (),
    ) -> None:
        """`answer` is its index among those that share the `matcher`."""
        self._matcher = matcher
        self._answer = answer
        self._end_tokens = list(end_tokens)
        self._call_tokens = list(call_tokens)
        self._opening, self._closing = opening, closing
        self._phase = phase
        self._forced: list[int] = []  # the rest of a marker
        if phase == "must reason":
            self._phase, self._forced = "reasoning", list(opening)

    def is_ready(self, timeout: float) -> bool:
        """Whether `allowed` can be called. The mask is computed beside the step that needs it."""
        return self._matcher.has_mask(self._answer, timeout)

    def allowed(self, vocab_size: int) -> NDArray[np.bool_]:
        if self._forced:
            return np.isin(np.arange(vocab_size), self._forced[:1])
        if self._phase in ("reasoning", "calling"):
            allowed = np.ones(vocab_size, np.bool_)
            allowed[self._end_tokens] = self._phase == "calling"
            return allowed
        bits = np.frombuffer(self._matcher.mask(self._answer), np.uint8)
        allowed = np.unpackbits(bits, count=vocab_size, bitorder="little").view(np.bool_)
        if not allowed.any():
            raise InvalidRequest("The answer cannot be held to its format: no token fits it.")
        allowed[self._call_tokens] = True
        if self._phase == "may reason":
            allowed[self._opening[0]] = True
        return allowed

    def advance(self, token: int) -> None:
        if self._forced:
            self._forced.pop(0)
        elif self._phase == "may reason" and token == self._opening[0]:
            self._phase, self._forced = "reasoning", list(self._opening[1:])
        elif self._phase == "reasoning":
            if token == self._closing[0]:
                self._phase, self._forced = "answering", list(self._closing[1:])
        elif self._phase == "calling" or token in self._call_tokens:
            self._phase = "calling"
        elif token not in self._end_tokens:
            self._phase, self._call_tokens = "answering", []
            self._matcher.advance(self._answer, token)
