"""Adds up what several routers have counted, for the planner and for each other."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

from expert_actors.pool.cluster import Clock
from expert_actors.pool.publisher import ABSENT_SECONDS
from expert_actors.table import PoolTable
from moeray.results import Load, RouterStatus


@dataclass(frozen=True)
class RouterReport:
    """The counts of some routers, since each one started."""

    routers: tuple[RouterStatus, ...]
    load: Load
    actors: Mapping[int, tuple[int, float]]  # rows and busy seconds

    def actor_totals(self, actor: int) -> tuple[int, float]:
        return self.actors.get(actor, (0, 0.0))

    def __add__(self, other: "RouterReport") -> "RouterReport":
        ours, theirs = self.load, other.load
        load = Load(
            ours.expert_tokens + theirs.expert_tokens,
            ours.prompt_tokens + theirs.prompt_tokens,
            ours.generation_tokens + theirs.generation_tokens,
        )
        actors = dict(self.actors)
        for actor, (more_rows, more_seconds) in other.actors.items():
            rows, seconds = self.actor_totals(actor)
            actors[actor] = rows + more_rows, seconds + more_seconds
        return RouterReport(self.routers + other.routers, load, actors)


@dataclass(frozen=True)
class PollReply:
    """The supervisor's answer to a router's long poll."""

    table: PoolTable | None  # if there is a newer one than it has
    imbalance: float
    other_routers: RouterReport | None
    repair_progress: int  # changes for as long as missing experts are on their way back


class RouterReports:
    """Keeps each router's latest report, until that router has gone quiet."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._latest: dict[str, tuple[RouterReport, float]] = {}  # with the time of each

    def note(self, router: str, report: RouterReport) -> NDArray[np.int64]:
        """Returns the experts' tokens since that router's last report."""
        now = self._clock()
        last, _ = self._latest.get(router, (report, now))
        self._latest = {
            name: (latest, time)
            for name, (latest, time) in self._latest.items()
            if now - time < ABSENT_SECONDS
        }
        self._latest[router] = report, now
        return report.load.expert_tokens - last.load.expert_tokens

    def besides(self, router: str) -> RouterReport | None:
        """The sum of the other routers' reports."""
        others = [report for name, (report, _) in self._latest.items() if name != router]
        return reduce(add, others) if others else None
