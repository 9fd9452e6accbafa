"""Keeps the text of a message from becoming control tokens, which could forge a turn.

A template joins its own markers and the messages into one string. So before that, `ESCAPE` is put
inside each marker that a message has. A tokenizer looks for markers before it normalises the text
between them, and the normaliser of the one that is made here takes `ESCAPE` out again.
"""

import re
import secrets
from collections.abc import Collection
from itertools import groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer, normalizers

# Digits come through JSON, a change of case and a template's other filters as they are.
ESCAPE = f"{secrets.randbelow(10**16):016}"


def control_tokens(backend: Tokenizer, template: str) -> set[str]:
    """Many families do not mark all of theirs as special. Other added tokens are ordinary text."""
    return {
        text
        for token in backend.get_added_tokens_decoder().values()
        if len((text := token.content).strip()) > 1
        and (
            token.special
            or text in template
            or text.startswith(("<|", "<\N{FULLWIDTH VERTICAL LINE}"))
        )
    }


class Escaper:
    """Puts `ESCAPE` after the first character of each of some markers."""

    def __init__(self, markers: Collection[str]) -> None:
        starts = (f"{re.escape(first)}(?={_any_of(rests)})" for first, rests in _by_first(markers))
        self._starts = re.compile("|".join(starts) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A copy of a JSON value, with all its strings escaped."""
        if isinstance(value, str):
            return self._starts.sub(lambda start: start[0] + ESCAPE, value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        return list(map(self, value)) if isinstance(value, list) else value


def unescaping_tokenizer(backend: Tokenizer, controls: Collection[str]) -> Tokenizer:
    """Like `backend`, whose vocabulary it shares, but for escaped text."""
    own = Tokenizer(backend.model)
    usual = [backend.normalizer] if backend.normalizer else []
    own.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *usual])
    own.pre_tokenizer = backend.pre_tokenizer
    own.add_tokens(
        [
            AddedToken(
                token.content,
                single_word=token.single_word,
                lstrip=token.lstrip,
                rstrip=token.rstrip,
                normalized=token.normalized and token.content not in controls,
            )
            for _, token in sorted(backend.get_added_tokens_decoder().items())
        ]
    )
    return own


def _any_of(texts: list[str]) -> str:
    """A pattern in the shape of a trie. A plain one would try a thousand markers at each '<'."""
    if "" in texts:
        return ""
    return f"(?:{'|'.join(re.escape(first) + _any_of(rests) for first, rests in _by_first(texts))})"


def _by_first(texts: Collection[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(texts), key=lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]
