"""Releases an answer's text as its tokens come: whole characters, and no part of a stop string."""

from collections.abc import Callable, Mapping, Sequence

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_CONTEXT_TOKENS = 4
_MAX_PENDING_CHARACTERS = 8  # a longer run of replacement characters is really there
_MAX_PENDING_TOKENS = 64  # of such a run; all are decoded again with each new one
_SURROGATES = 0xD800  # decoded text has none, so they can stand for tokens that have no text


class Detokenizer:
    """The incremental detokenizer of one answer. It also looks for the stop strings."""

    def __init__(
        self,
        decode: Callable[[Sequence[int]], str],
        prompt: Sequence[int],
        stops: Sequence[str],
        hidden: Mapping[int, str] | None = None,
    ) -> None:
        """`hidden` has the special tokens that a stop string names, and `decode` leaves out."""
        self.stopped = False
        self.num_pending = 0  # replacement characters that later tokens may yet complete
        self._decode = decode
        self._stand_ins = {token: chr(_SURROGATES + n) for n, token in enumerate(hidden or {})}
        self._erase_stand_ins = dict.fromkeys(map(ord, self._stand_ins.values()))
        with_stand_ins = list(stops)
        for token, text in (hidden or {}).items():
            with_stand_ins = [stop.replace(text, self._stand_ins[token]) for stop in with_stand_ins]
        self._stops = list({*stops, *with_stand_ins})  # a model can also spell such a token out
        # A token's text can depend on what precedes it, so new tokens are decoded after old ones.
        self._context_tokens = list(prompt[-_CONTEXT_TOKENS:])
        if decode(self._context_tokens).endswith(_REPLACEMENT):
            self._context_tokens = []
        self._new_tokens: list[int] = []
        self._num_released = 0  # characters of the new tokens' text that have been passed on
        self._held = ""  # decoded, but perhaps the start of a stop string

    def push(self, tokens: Sequence[int], last: bool) -> str:
        """Returns the text that is now certain. Sets `stopped` if a stop string has come."""
        text = self._cut_at_stop(self._held + self._detokenize(tokens, last), last)
        if self._stand_ins:
            return text.translate(self._erase_stand_ins)
        return text

    def _detokenize(self, tokens: Sequence[int], last: bool) -> str:
        """Returns the new whole characters, and a stand-in for each hidden token."""
        self._new_tokens += tokens
        context_length = len(self._decode(self._context_tokens))
        new_text = self._decode(self._context_tokens + self._new_tokens)[context_length:]

        num_trailing = len(new_text) - len(new_text.rstrip(_REPLACEMENT))
        self.num_pending = min(num_trailing, _MAX_PENDING_CHARACTERS)
        is_long_run = (
            num_trailing >= _MAX_PENDING_CHARACTERS and len(self._new_tokens) > _MAX_PENDING_TOKENS
        )
        if last or is_long_run:
            self.num_pending = 0

        end = len(new_text) - self.num_pending
        text = new_text[self._num_released : end]
        if self.num_pending:
            self._num_released = max(self._num_released, end)
        else:
            if new_text:
                self._context_tokens = self._new_tokens
            self._new_tokens = []
            self._num_released = 0
        return text + "".join(self._stand_ins.get(token, "") for token in tokens)

    def _cut_at_stop(self, text: str, last: bool) -> str:
        """Returns the text before a stop string, and holds back what could begin one."""
        if found := [index for stop in self._stops if (index := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        cut = len(text) if last else partial_marker_start(text, self._stops)
        self._held = text[cut:]
        return text[:cut]


class TextOffsets:
    """A finder of each token's offset in the text. The tokens of one character share its offset."""

    def __init__(
        self, decode: Callable[[Sequence[int]], str], prompt: Sequence[int], start: int = 0
    ) -> None:
        self._detokenizer = Detokenizer(decode, prompt, ())
        self._length = start

    def push(self, token: int) -> int:
        """Returns the offset of the next token."""
        num_pending = self._detokenizer.num_pending
        start = self._length
        text = self._detokenizer.push([token], last=False)
        self._length += len(text)
        # Earlier tokens' bytes that never became a character come before this token.
        stray = len(text) - len(text.lstrip(_REPLACEMENT))
        return start + min(num_pending, stray)


def partial_marker_start(text: str, markers: Sequence[str]) -> int:
    """Returns where the longest suffix of `text` that could begin one of `markers` starts."""
    longest = max(map(len, markers), default=0)
    for start in range(max(0, len(text) - longest), len(text)):
        if any(marker.startswith(text[start:]) for marker in markers):
            return start
    return len(text)
