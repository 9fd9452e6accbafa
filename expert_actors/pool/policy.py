"""When to rebalance and when to scale, judged from the recent past."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from expert_actors.placement.measures import Loads, load_fractions

_LEAST_TOKENS_PER_EXPERT = 50  # with fewer, an imbalance may be chance
_EVEN_FRACTION = 0.1  # no expert is taken to stay idle
_MIN_GAIN = 0.05
_PAYBACK_SECONDS = 300
_LOAD_BYTES_PER_SECOND = 5e8
_ALIKE_SPEEDS = 0.8
_LEAST_BUSY_SECONDS = 0.2
# Actors wait while the router runs attention, so even a saturated pool is often idle.
_BUSY, _IDLE = 0.4, 0.2


@dataclass
class _ActorWork:
    """One actor's totals as last seen, and their recent, decaying part."""

    work_so_far: int
    seconds_so_far: float
    work: float = 0.0
    seconds: float = 0.0
    rate: float | None = None  # kept while it has too little work to be measured again


class LoadHistory:
    """The experts' recent tokens and the actors' recent work, which `decay` halves."""

    def __init__(self, layers: int, experts: int, now: float) -> None:
        self.tokens: Loads = np.zeros((layers, experts))
        self._work: dict[int, _ActorWork] = {}
        self._since = now

    def observe(self, totals: Mapping[int, tuple[int, float]]) -> None:
        """Takes every actor's total work and busy seconds."""
        self._work = {n: self._work.get(n) or _ActorWork(*total) for n, total in totals.items()}
        for actor, (work, seconds) in totals.items():
            recent = self._work[actor]
            recent.work += work - recent.work_so_far
            recent.seconds += seconds - recent.seconds_so_far
            recent.work_so_far, recent.seconds_so_far = work, seconds
            if recent.seconds > _LEAST_BUSY_SECONDS:
                recent.rate = recent.work / recent.seconds

    def decay(self, now: float) -> None:
        self.tokens /= 2
        self._since = (self._since + now) / 2
        for recent in self._work.values():
            recent.work, recent.seconds = recent.work / 2, recent.seconds / 2

    @property
    def has_enough_tokens(self) -> bool:
        return bool(self.tokens.mean() >= _LEAST_TOKENS_PER_EXPERT)

    def loads(self) -> Loads:
        """Each expert's fraction of its layer's tokens. With too few tokens, all are even."""
        tokens = self.tokens if self.has_enough_tokens else np.zeros_like(self.tokens)
        fractions = load_fractions(tokens)
        fractions += _EVEN_FRACTION * (fractions.mean() - fractions)
        return fractions

    def speeds(self) -> dict[int, float]:
        """The slow actors' speeds, relative to the fastest. Small differences are noise."""
        rates = {actor: recent.rate for actor, recent in self._work.items() if recent.rate}
        speeds = {actor: rate / max(rates.values()) for actor, rate in rates.items()}
        return {actor: speed for actor, speed in speeds.items() if speed < _ALIKE_SPEEDS}

    def utilizations(self, now: float) -> list[float]:
        """The fraction of the recent time for which each actor was busy."""
        return [recent.seconds / (now - self._since) for recent in self._work.values()]


def is_worth_moving(before: float, after: float, max_utilization: float, moved_bytes: int) -> bool:
    """Whether going from one imbalance to another soon saves the time that the loading takes."""
    gain = 1 - after / before
    saved_seconds = gain * max_utilization * _PAYBACK_SECONDS
    return gain >= _MIN_GAIN and saved_seconds > moved_bytes / _LOAD_BYTES_PER_SECOND


def autoscale(utilizations: list[float], fewest: int, most: int) -> int:
    """The size to have next. It shrinks only to a pool that would be far from growing again."""
    actors, busy = len(utilizations), sum(utilizations)
    wanted = actors
    if busy > _BUSY * actors:
        wanted += 1
    elif busy < _IDLE * (actors - 1):
        wanted -= 1
    return min(max(wanted, fewest), most)
