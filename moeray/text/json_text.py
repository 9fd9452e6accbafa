"""Reads JSON as clients write it."""

import re

_HIGH, _LOW = rb"\\u[dD][89abAB][0-9a-fA-F]{2}", rb"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_LONE_SURROGATE = re.compile(rb"%s(?!%s)|%s(?<!%s%s)" % (_HIGH, _LOW, _LOW, _HIGH, _LOW))


def replace_lone_surrogate_escapes(text: bytes) -> bytes:
    """JavaScript can cut a string inside an emoji. Each lone half becomes U+FFFD."""
    if not (b"\\ud" in text or b"\\uD" in text):
        return text
    # After this, every backslash begins an escape.
    return _LONE_SURROGATE.sub(rb"\\ufffd", text.replace(b"\\\\", b"\\u005c"))
