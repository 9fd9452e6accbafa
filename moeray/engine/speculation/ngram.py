"""Guesses a sequence's next tokens from an earlier place where its last ones occurred.

A step checks the guesses by choosing each token as it otherwise would, so no bit changes. Each one
makes the step read more experts, though, so it guesses only on good evidence.
"""

from array import array

_SHORTEST_MATCH, _LONGEST_MATCH = 4, 32
_MOST_TOKENS = 11
_WIDTH = array("i").itemsize


class NgramProposer:
    def __init__(self) -> None:
        self._text = bytearray()
        self._least_match = _SHORTEST_MATCH

    def draft(self, tokens: list[int], room: int) -> list[int]:
        """Half as many tokens as have matched. `tokens` may only grow between calls."""
        self._text += array("i", tokens[len(self._text) // _WIDTH :]).tobytes()
        guesses, match = [], self._least_match
        while match <= _LONGEST_MATCH and (end := self._find(match)):
            guesses = tokens[end : end + min(match // 2, _MOST_TOKENS, room)]
            match *= 2
        return guesses

    def note(self, drafted: int, accepted: int) -> None:
        """After a poor draft it wants a longer match, and after a good one a shorter."""
        if 3 * accepted < drafted:
            self._least_match = min(2 * self._least_match, _LONGEST_MATCH)
        elif accepted == drafted:
            self._least_match = max(self._least_match // 2, _SHORTEST_MATCH)

    def _find(self, match: int) -> int:
        """Where the first earlier run like the last `match` tokens ends, or 0."""
        start = self._text.find(self._text[-match * _WIDTH :], 0, -_WIDTH)
        return 0 if start < 0 or start % _WIDTH else start // _WIDTH + match
