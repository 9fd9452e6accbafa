"""Adds up what several routers have counted, for the planner and for each other."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import add

import numpy as np
from numpy.typing import NDArray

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
        totals = {
            n: (self.actor_totals(n), other.actor_totals(n)) for n in {*self.actors, *other.actors}
        }
        actors = {n: (a[0] + b[0], a[1] + b[1]) for n, (a, b) in totals.items()}
        return RouterReport(self.routers + other.routers, load, actors)


@dataclass(frozen=True)
class PollReply:
    """What a router gets for its report."""

    table: PoolTable | None  # if there is a newer one than it has
    imbalance: float
    other_routers: RouterReport | None
    repair_progress: int  # changes for as long as missing experts are on their way back


class RouterReports:
    def __init__(self) -> None:
        self._latest: dict[str, tuple[RouterReport, float]] = {}

    def note(self, router: str, report: RouterReport) -> NDArray[np.int64]:
        """Returns the experts' tokens since that router's last report."""
        now = time.monotonic()
        last, _ = self._latest.get(router, (report, now))
        self._latest = {
            r: seen for r, seen in self._latest.items() if now - seen[1] < ABSENT_SECONDS
        }
        self._latest[router] = report, now
        return report.load.expert_tokens - last.load.expert_tokens

    def besides(self, router: str) -> RouterReport | None:
        others = [report for name, (report, _) in self._latest.items() if name != router]
        return reduce(add, others) if others else None
