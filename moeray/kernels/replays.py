"""Remembers runs of kernel calls, so that a step does not pay Python for each call again."""

import math
from collections.abc import Callable, Hashable

Work = Callable[[], None]


class Replays:
    """Work runs as it is the first time, when it may compile and allocate, and is then captured."""

    def __init__(self, capture: Callable[[Work], Work], most: float = math.inf) -> None:
        """`capture` records work without running it. Past `most` keys, all are forgotten."""
        self._capture = capture
        self._most = most
        self._replays: dict[Hashable, Work | None] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """Work without a `key` just runs."""
        if key is None:
            work()
        elif replay := self._replays.get(key):
            replay()
        elif key in self._replays:
            replay = self._replays[key] = self._capture(work)
            replay()
        else:
            if len(self._replays) >= self._most:
                self.clear()
            work()
            self._replays[key] = None

    def clear(self) -> None:
        """A recording holds addresses, so none survives the move of a buffer."""
        self._replays.clear()
