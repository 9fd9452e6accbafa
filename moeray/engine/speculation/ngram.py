"""Guesses a sequence's next tokens from an earlier place where its last ones occurred.

A step checks the guesses by choosing each token as it otherwise would, so no bit changes. Each one
makes the step read more experts, though, so it guesses only on good evidence.
"""

from array import array

_SHORTEST_MATCH, _LONGEST_MATCH = 4, 32
_MAX_DRAFT_TOKENS = 11
_TOKEN_BYTES = array("i").itemsize


class NgramProposer:
    """One sequence's source of drafts, by prompt lookup."""

    def __init__(self) -> None:
        self._token_bytes = bytearray()  # the sequence in a form that Python searches quickly
        self._min_match = _SHORTEST_MATCH

    def propose(self, token_ids: list[int], room: int) -> list[int]:
        """A draft half as long as the longest match. `token_ids` may only grow between calls."""
        num_known = len(self._token_bytes) // _TOKEN_BYTES
        self._token_bytes += array("i", token_ids[num_known:]).tobytes()
        draft, match = [], self._min_match
        while match <= _LONGEST_MATCH and (end := self._find(match)):
            draft = token_ids[end : end + min(match // 2, _MAX_DRAFT_TOKENS, room)]
            match *= 2
        return draft

    def record(self, drafted: int, accepted: int) -> None:
        """After a poor draft it wants a longer match, and after a good one a shorter."""
        if 3 * accepted < drafted:
            self._min_match = min(2 * self._min_match, _LONGEST_MATCH)
        elif accepted == drafted:
            self._min_match = max(self._min_match // 2, _SHORTEST_MATCH)

    def _find(self, match: int) -> int | None:
        """Where the first earlier run like the last `match` tokens ends."""
        ending = self._token_bytes[-match * _TOKEN_BYTES :]
        start = self._token_bytes.find(ending, 0, -_TOKEN_BYTES)
        if start < 0 or start % _TOKEN_BYTES:
            return None
        return start // _TOKEN_BYTES + match
