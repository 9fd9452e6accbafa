"""Decides into how many micro-batches a step is cut, by timing the choices on real steps.

More of them hide more of a hop behind attention, but each reads the weights again. Which weighs
more depends on the devices, the network and the step's size. The bits are the same either way.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from statistics import median

from moeray.model.batch import ALIGNMENT

CHOICES = (1, 2, 4)
_SAMPLES = 3
_TRIAL_EVERY = 40  # steps
_MIN_GAIN = 0.03


class _Timings:
    """The recent time per row of each choice, in steps of about one size."""

    def __init__(self) -> None:
        self.costs: defaultdict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._steps = 0

    def choose(self, choices: list[int]) -> int:
        self._steps += 1
        least_known = min(choices, key=lambda count: len(self.costs[count]))
        if len(self.costs[least_known]) < _SAMPLES:
            return least_known
        best = min(choices, key=self._handicapped_cost)
        if self._steps % _TRIAL_EVERY:
            return best
        others = [count for count in choices if count != best]
        return others[self._steps // _TRIAL_EVERY % len(others)]

    def _handicapped_cost(self, count: int) -> float:
        """Cutting a step has to win clearly, or noise would decide."""
        cost = median(self.costs[count])
        return cost if count == 1 else cost * (1 + _MIN_GAIN)


class Overlap:
    """The policy that chooses each step's number of micro-batches."""

    def __init__(
        self,
        fixed: int | None = 1,
        could_pay: Callable[[], bool] = lambda: True,
        on_step: Callable[[int], None] = lambda count: None,
        clock: Callable[[], float] = time.perf_counter,
    ) -> None:
        """Without a `fixed` count it adapts, whenever overlapping `could_pay`."""
        self._fixed = fixed
        self._could_pay = could_pay
        self._on_step = on_step
        self._clock = clock
        self._timings: defaultdict[int, _Timings] = defaultdict(_Timings)

    @contextmanager
    def micro_batches(self, rows: int) -> Iterator[int]:
        """How many to use for the step that runs inside the block."""
        choices = [count for count in CHOICES if count * ALIGNMENT <= rows]
        if self._fixed or len(choices) < 2 or not self._could_pay():
            count = min(self._fixed or 1, max(rows // ALIGNMENT, 1))
            yield count
        else:
            timings = self._timings[rows.bit_length()]
            count, start = timings.choose(choices), self._clock()
            yield count
            timings.costs[count].append((self._clock() - start) / rows)
        self._on_step(count)
