"""Turns text into tokens, and tokens into text."""

import threading
from collections.abc import Sequence
from concurrent.futures import CancelledError
from functools import lru_cache
from itertools import accumulate
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from moeray.checkpoint.config import read_end_tokens
from moeray.checkpoint.files import read_json_if_any
from moeray.errors import InvalidRequest, StartupError
from moeray.text.chat.escaping import ESCAPE, unescaping_tokenizer
from moeray.text.chat.template import ChatTemplate

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model")
_MAX_TOKENS_WITH_GIL = 1000  # more tokens are decoded by a call that releases the GIL
_PART_CHARACTERS = 1 << 14
_LONG_TEXT = 1 << 20
_MAX_CHARACTERS_PER_TOKEN = 12  # prose has about 4, and code fewer
_TOKENS_PER_CUT = 8  # generous: cutting a word in two adds one or two


class Tokenizer:
    """The checkpoint's tokenizer. A checkpoint without one takes token ids and gives no text."""

    def __init__(self, folder: Path) -> None:
        self.hf_tokenizer: Any = None  # transformers' tokenizer, if the checkpoint has one
        self.template: ChatTemplate | None = None
        self.eos_token_ids = read_end_tokens(folder)
        self.token_text = lru_cache(maxsize=1 << 16)(self._token_text)
        self._hidden_tokens: dict[int, str] = {}
        if not any((folder / name).exists() for name in _TOKENIZER_FILES):
            return
        try:
            self.hf_tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:  # tokenizers raises nothing narrower
            raise StartupError(f"The tokenizer in {folder} cannot be read: {error}") from None
        self.hf_tokenizer.backend_tokenizer.no_truncation()
        self.hf_tokenizer.backend_tokenizer.no_padding()
        if self.hf_tokenizer.eos_token_id is not None:
            self.eos_token_ids |= {self.hf_tokenizer.eos_token_id}
        if self.hf_tokenizer.chat_template:
            self.template = ChatTemplate(self.hf_tokenizer)
        markers = self.template.markers if self.template else ""
        self._hidden_tokens = {
            token_id: token.content
            for token_id, token in self.hf_tokenizer.added_tokens_decoder.items()
            if token_id in self.eos_token_ids or (token.special and token.content not in markers)
        }
        controls = self.template.control_tokens if self.template else ()
        self._unescaping = unescaping_tokenizer(self.hf_tokenizer.backend_tokenizer, controls)

    def encode(
        self, text: str, limit: int, add_special: bool, cancelled: threading.Event | None = None
    ) -> list[int]:
        """Tokenizes `text`. One of far more than `limit` tokens is cut short, still over it."""
        if self.hf_tokenizer is None:
            raise InvalidRequest("This checkpoint has no tokenizer. Send token ids.")
        backend = self._unescaping if ESCAPE in text else self.hf_tokenizer.backend_tokenizer
        if len(text) > min(limit, _LONG_TEXT):
            first_tokens = _tokens_if_over_limit(backend, text, limit, cancelled)
            if first_tokens:
                return first_tokens
        return _encode(backend, text, add_special)

    def encode_marker(self, marker: str) -> list[int]:
        """Tokenizes a short text, such as `<think>`, with no special tokens added."""
        return self.encode(marker, len(marker), add_special=False)

    def offsets(self, text: str) -> list[int]:
        """Returns where each token of a raw prompt begins in it. An added BOS has no length."""
        (encoding,) = self.hf_tokenizer.backend_tokenizer.encode_batch([text])
        ends = [0, *accumulate((end for _, end in encoding.offsets), max)]
        # Some tokenizers report a start past the token's leading space.
        starts = (min(start, end) for (start, _), end in zip(encoding.offsets, ends, strict=False))
        return list(accumulate(starts, max))

    def hidden_tokens_in(self, texts: Sequence[str]) -> dict[int, str]:
        """Returns the tokens that `decode` leaves out, and whose text is in one of `texts`."""
        joined = "\0".join(texts)
        return {
            token: text for token, text in self._hidden_tokens.items() if joined and text in joined
        }

    def decode(self, tokens: Sequence[int], special: bool = False) -> str:
        """Returns the text of `tokens`.

        Without `special`, it leaves out the special tokens that mark no reasoning or tool call.
        """
        if self.hf_tokenizer is None:
            return ""
        if not special:
            tokens = [token for token in tokens if token not in self._hidden_tokens]
        backend = self.hf_tokenizer.backend_tokenizer
        if len(tokens) > _MAX_TOKENS_WITH_GIL:
            return str(backend.decode_batch([tokens], False)[0])
        return str(backend.decode(tokens, False))

    def _token_text(self, token: int) -> str:
        return self.decode([token], special=True) or f"token_id:{token}"


def load_tokenizer(folder: Path) -> Tokenizer:
    """One that names code of its own is accepted only if transformers can read it without."""
    names_code = read_json_if_any(folder / "tokenizer_config.json").get("auto_map")
    try:
        tokenizer = Tokenizer(folder)
        if tokenizer.hf_tokenizer is not None or not names_code:
            return tokenizer
    except StartupError:
        if not names_code:
            raise
    raise StartupError(
        f"The tokenizer in {folder} needs remote code, as auto_map in tokenizer_config.json says, "
        "and moeray runs none. It needs a tokenizer.json that transformers can read."
    )


def _tokens_if_over_limit(
    backend: Any, text: str, limit: int, cancelled: threading.Event | None
) -> list[int] | None:
    """Returns roughly the first tokens of a text with clearly more than `limit`, or else None.

    It tokenizes part by part, because one call cannot be stopped and takes seconds on a long word.
    A text that fits only because it consists of such words is refused.
    """
    size = min(_PART_CHARACTERS, 8 * limit + 64)
    tokens: list[int] = []
    # A run of one character gives the same part again and again.
    encode_part = lru_cache(maxsize=1)(lambda part: _encode(backend, part, add_special=False))
    parts = (text[start : start + size] for start in range(0, len(text), size))
    for cuts, part in enumerate(parts, 1):
        if cancelled and cancelled.is_set():
            raise CancelledError
        tokens += encode_part(part)
        # A cut through an escape leaves its digits, each of which may be a token.
        if len(tokens) > limit + cuts * (_TOKENS_PER_CUT + len(ESCAPE)):
            return tokens
    if len(text) > max(_LONG_TEXT, _MAX_CHARACTERS_PER_TOKEN * len(tokens)):
        raise InvalidRequest(
            f"The text has over {_LONG_TEXT:,} characters, and over {_MAX_CHARACTERS_PER_TOKEN} "
            "for each token, as long runs of one character do. That takes too long to tokenise."
        )
    return None


def _encode(backend: Any, text: str, add_special: bool) -> list[int]:
    """Tokenizes by the batch call, which releases the GIL and changes no shared state."""
    (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special)
    tokens: list[int] = encoding.ids
    return tokens
