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
_CONTROL_PREFIXES = "<|", "<\N{FULLWIDTH VERTICAL LINE}"


def control_tokens(backend: Tokenizer, template: str) -> set[str]:
    """Returns the added tokens that structure a chat. Many families mark only some as special."""
    controls = set()
    for token in backend.get_added_tokens_decoder().values():
        text = token.content
        is_control = token.special or text in template or text.startswith(_CONTROL_PREFIXES)
        if is_control and len(text.strip()) > 1:
            controls.add(text)
    return controls


class Escaper:
    """A function that puts `ESCAPE` after the first character of each of `markers`."""

    def __init__(self, markers: Collection[str]) -> None:
        starts = (
            f"{re.escape(first)}(?={_trie_pattern(rests)})"
            for first, rests in _group_by_first_character(markers)
        )
        self._starts = re.compile("|".join(starts) or "(?!)")  # that never matches

    def __call__(self, value: Any) -> Any:
        """Returns a copy of a JSON value, with all its strings escaped."""
        if isinstance(value, str):
            return self._starts.sub(lambda start: start[0] + ESCAPE, value)
        if isinstance(value, dict):
            return {self(key): self(each) for key, each in value.items()}
        if isinstance(value, list):
            return list(map(self, value))
        return value


def unescaping_tokenizer(backend: Tokenizer, controls: Collection[str]) -> Tokenizer:
    """Returns a tokenizer for escaped text. It shares the vocabulary of `backend`."""
    unescaping = Tokenizer(backend.model)
    original = [backend.normalizer] if backend.normalizer else []
    unescaping.normalizer = normalizers.Sequence([normalizers.Replace(ESCAPE, ""), *original])
    unescaping.pre_tokenizer = backend.pre_tokenizer
    unescaping.add_tokens(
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
    return unescaping


def _trie_pattern(texts: list[str]) -> str:
    """Returns a regex for any of `texts`. A flat one would try a thousand markers at each '<'."""
    if "" in texts:
        return ""
    branches = (
        re.escape(first) + _trie_pattern(rests) for first, rests in _group_by_first_character(texts)
    )
    return f"(?:{'|'.join(branches)})"


def _group_by_first_character(texts: Collection[str]) -> list[tuple[str, list[str]]]:
    groups = groupby(sorted(texts), key=lambda text: text[0])
    return [(first, [text[1:] for text in group]) for first, group in groups]
