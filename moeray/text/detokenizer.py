"""Releases an answer's text as its tokens come: whole characters, and no part of a stop string."""

from collections.abc import Callable, Mapping, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MOST_INCOMPLETE = 8  # a longer run of replacement characters is really there
_MOST_WAITING = 64  # tokens of such a run, which are all decoded again with each new one
_SURROGATES = 0xD800  # decoded text has none, so they can stand for tokens that have no text


class Detokenizer:
    """One answer's detokeniser, which also looks for its stop strings."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        hidden: Mapping[int, str] | None = None,
    ) -> None:
        """`hidden` has the special tokens that a stop string names, and `decode` leaves out."""
        self.stopped = False
        self.unsure = 0  # how many replacement characters wait to see if they become one character
        self._decode = decode
        self._stand_ins = {token: chr(_SURROGATES + n) for n, token in enumerate(hidden or {})}
        self._erase_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        named = list(stops)
        for token, text in (hidden or {}).items():
            named = [stop.replace(text, self._stand_ins[token]) for stop in named]
        self._stops = list({*stops, *named})  # a model can also spell such a token out
        # A token's text can depend on what precedes it, so new tokens are decoded after old ones.
        self._old = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._old).endswith(_INCOMPLETE):
            self._old = []
        self._new: list[int] = []
        self._taken = 0  # characters of the new tokens that have gone out, or into `_held`
        self._held = ""  # decoded, but perhaps the start of a stop string

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """The text that is now certain. Sets `stopped` if a stop string has come."""
        text = self._cut(self._held + self._detokenize(tokens, last), last)
        return text.translate(self._erase_stand_ins) if self._stand_ins else text

    def _detokenize(self, tokens: Sequence[int], last: bool) -> str:
        self._new += tokens
        fresh = self._decode(self._old + self._new)[len(self._decode(self._old)) :]
        unsure = min(len(fresh) - len(fresh.rstrip(_INCOMPLETE)), _MOST_INCOMPLETE)
        if last or (unsure == _MOST_INCOMPLETE and len(self._new) > _MOST_WAITING):
            unsure = 0
        text, self.unsure = fresh[self._taken : len(fresh) - unsure], unsure
        if unsure:
            self._taken = max(self._taken, len(fresh) - unsure)
        else:
            self._old, self._new, self._taken = self._new if fresh else self._old, [], 0
        return text + "".join(self._stand_ins.get(token, "") for token in tokens)

    def _cut(self, text: str, last: bool) -> str:
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        cut = len(text) if last else first_possible(text, self._stops)
        self._held = text[cut:]
        return text[:cut]


class TextOffsets:
    """Finds where each token begins in the text. The tokens of one character all begin at that."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], start: int = 0
    ) -> None:
        self._stream = Detokenizer(decode, prompt, ())
        self._length = start

    def push(self, token: int) -> int:
        waiting, start = self._stream.unsure, self._length
        text = self._stream.push([token], last=False)
        self._length += len(text)
        stray = len(text) - len(text.lstrip(_INCOMPLETE))  # earlier tokens' bytes that stayed alone
        return start + min(waiting, stray)


def first_possible(text: str, markers: Sequence[str]) -> int:
    """Where the longest end of `text` that could begin one of `markers` starts."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
