"""Metrics of experts and actors. What changes on every hop is a plain number until a scrape."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from expert_actors.table import PoolTable, State
from router_service.metrics.registry import PREFIX, Registry


@dataclass
class ActorLoad:
    """The work that one actor has done for this router."""

    round_trips: Histogram
    rows: int = 0
    busy_seconds: float = 0.0

    def record(self, rows: int, busy_seconds: float, round_trip: float) -> None:
        self.rows += rows
        self.busy_seconds += busy_seconds
        self.round_trips.observe(round_trip)


class PoolMetrics(Collector):
    """The load of each expert and each actor, and the state of the pool."""

    def __init__(self, registry: Registry, layers: Sequence[int], experts: int) -> None:
        self._labels = [f'{{expert="{e}",layer="{n}"}}' for n in layers for e in range(experts)]
        self.expert_tokens = np.zeros((len(layers), experts), np.int64)
        self.actors: dict[int, ActorLoad] = {}
        self.imbalance = 1.0
        self.failovers = registry.counter("failovers", "Hops sent again after an actor failed.")
        self._round_trips = registry.histogram(
            "actor_round_trip_seconds", "From sending a hop to its rows.", range(-4, 1), "actor"
        )
        self._pool: tuple[PoolTable, NDArray[np.int64]]
        registry.register(self)

    def keep_actors(self, actors: list[int]) -> dict[int, ActorLoad]:
        """Export these actors, and no longer those that have gone."""
        for gone in self.actors.keys() - set(actors):
            self._round_trips.remove(gone)
        self.actors = {
            n: self.actors.get(n) or ActorLoad(self._round_trips.labels(n)) for n in actors
        }
        return self.actors

    def set_table(self, table: PoolTable, replicas: NDArray[np.int64]) -> None:
        self._pool = table, replicas

    def by_expert(self) -> bytes:
        """The series of each expert, as text. The library would hold up streams to write them."""
        lines = []
        for kind, name, text, grid in [
            ("counter", "expert_tokens_total", "Tokens routed to an expert.", self.expert_tokens),
            ("gauge", "expert_replicas", "Actors that can run an expert now.", self._pool[1]),
        ]:
            name, cells = PREFIX + name, zip(self._labels, grid.ravel().tolist(), strict=True)
            lines += [f"# HELP {name} {text}\n# TYPE {name} {kind}\n"]
            lines += [f"{name}{labels} {value}\n" for labels, value in cells]
        return "".join(lines).encode()

    def collect(self) -> Iterator[Metric]:
        table, replicas = self._pool
        actors, facts = self.actors.items(), table.facts
        states = [actor.state for actor in table.actors]
        counter, gauge = CounterMetricFamily, GaugeMetricFamily

        rows = {(actor,): load.rows for actor, load in actors}
        yield _family(counter, "actor_rows", "Assignments computed.", ["actor"], rows)
        busy = {(actor,): load.busy_seconds for actor, load in actors}
        yield _family(counter, "actor_busy_seconds", "Time computing.", ["actor"], busy)
        counts = {(state,): states.count(state) for state in get_args(State)}
        yield _family(gauge, "actors", "Actors in each state.", ["state"], counts)
        labels = ["actor", "node", "device", "state"]
        held_experts = {
            (m.id, m.address, m.device, m.state): int(held.sum())
            for m, held in zip(table.actors, table.placement, strict=True)
        }
        yield _family(
            gauge, "actor_experts", "Experts that an actor can run.", labels, held_experts
        )
        for kind, name, text, value in [
            (gauge, "experts_missing", "Experts that no actor can run now.", (replicas == 0).sum()),
            (gauge, "load_imbalance", "Busiest store over the ideal, lately.", self.imbalance),
            (gauge, "placement_version", "Grows with each change to the pool.", table.version),
            (counter, "expert_moves", "Experts loaded since the start.", facts.moves),
            (counter, "rebalances", "Rebalances that moved experts.", facts.rebalances),
            (counter, "actor_restarts", "Actors lost, and so replaced.", facts.restarts),
        ]:
            yield _family(kind, name, text, [], {(): value})


def _family(
    kind: Any, name: str, text: str, labels: list[str], values: Mapping[Any, Any]
) -> Metric:
    family = kind(PREFIX + name, text, labels=labels)
    for key, value in values.items():
        family.add_metric(list(map(str, key)), float(value))
    return family  # type: ignore[no-any-return]
