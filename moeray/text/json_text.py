"""Repairs JSON text that a strict parser would refuse."""

import re

_HIGH = rb"\\u[dD][89abAB][0-9a-fA-F]{2}"
_LOW = rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def replace_lone_surrogate_escapes(text: bytes) -> bytes:
    """Turns each escaped lone surrogate into U+FFFD. JavaScript can cut a string in an emoji."""
    if not (b"\\ud" in text or b"\\uD" in text):
        return text
    # Rewrite escaped backslashes first, so that every remaining backslash begins an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(b"\\\\", b"\\u005c"))
