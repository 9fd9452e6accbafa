"""Remembers runs of kernel calls, so that a step does not pay Python for each call again."""

import math
from collections.abc import Callable, Hashable

Work = Callable[[], None]


class Replays:
    """Captured runs of kernel calls by key, such as CUDA graphs.

    Work runs as it is the first time, when it may compile and allocate, and is then captured.
    """

    def __init__(self, capture: Callable[[Work], Work], max_keys: float = math.inf) -> None:
        """`capture` records work without running it. Past `max_keys` keys, all are dropped."""
        self._capture = capture
        self._max_keys = max_keys
        self._replays: dict[Hashable, Work | None] = {}

    def run(self, key: Hashable, work: Work) -> None:
        """Runs `work`, or replays what was captured for `key`. With no key it just runs."""
        if key is None:
            work()
        elif replay := self._replays.get(key):
            replay()
        elif key in self._replays:
            replay = self._replays[key] = self._capture(work)
            replay()
        else:
            if len(self._replays) >= self._max_keys:
                self.clear()
            work()
            self._replays[key] = None

    def clear(self) -> None:
        """Drops every capture. They hold addresses, so none survives the move of a buffer."""
        self._replays.clear()
