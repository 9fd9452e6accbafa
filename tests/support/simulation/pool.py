"""The real supervisor on a fake cluster, with a router, and the invariants that it must keep."""

import asyncio
import logging
import random
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from expert_actors.placement.planner import plan_placement
from expert_actors.pool.supervisor import Supervisor
from expert_actors.table import PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.machine import GIB
from moeray.model.spec import Precision
from tests.support.simulation.fake_cluster import FakeCluster, FakeMachines, expert_set

EXPERTS = 4  # in a layer, of 1 GiB each, so that a repair takes several waves
_RECOVERY_SECONDS = 300


@dataclass(frozen=True)
class Layout:
    """The cluster, the model and the settings of one simulated pool."""

    nodes: int = 1
    gpus_per_node: int = 0
    layers: int = 2
    actors: int = 2
    replicas: int = 1
    share_experts: bool = False
    slots: int = EXPERTS  # of each actor, in each layer
    review_seconds: float = 60.0
    real_planner: bool = False

    def model(self):
        experts = SimpleNamespace(count=EXPERTS, size=lambda itemsize: GIB)
        grid = self.layers, EXPERTS
        spec = SimpleNamespace(moe_layers=range(self.layers), grid=grid, experts=experts)
        return ServedModel(None, spec, Precision())

    def settings(self):
        return PoolSettings(
            expert_actors=self.actors,
            cpu_actors=0 if self.gpus_per_node else None,
            mixed_devices=False,
            gpu_memory_gib=None,
            expert_replicas=self.replicas,
            share_experts=self.share_experts,
            actor_memory_gib=self.slots * self.layers,
            rebalance=True,
            rebalance_interval=self.review_seconds,
            min_actors=None,
            max_actors=None,
            failover_timeout=10.0,
            namespace="simulation",
        )


class SimulatedPool(logging.Handler):
    """Use it with `async with`, in virtual time. Leaving the block raises any broken invariant.

    The supervisor's log goes into `history`, among the events.
    """

    def __init__(self, layout, seed=0):
        super().__init__()
        self.layout = layout
        self.machines = FakeMachines(seed, layout.nodes, layout.gpus_per_node)
        self.machines.on_change = self.check
        self.history = []
        self.violations = []
        self.table = None  # the latest that the running supervisor has published
        self.router_table = None  # the router's, unless it has been out of touch
        self.router_pause = 0.0  # seconds for which the router stops before it takes a table
        self.planner = plan_placement if layout.real_planner else self._random_placement
        self.supervisor = None
        self._random = random.Random(seed)
        self._router_version = 0

    async def __aenter__(self):
        self._loop = asyncio.get_running_loop()
        self._loop.set_exception_handler(lambda _, context: self.violate(f"asyncio: {context}"))
        self._logger = logger = logging.getLogger("expert_actors")
        self._logging_before = logger.level, logger.handlers, logger.propagate
        logger.setLevel(logging.INFO)
        logger.handlers, logger.propagate = [self], False
        self.start_supervisor()
        return self

    async def __aexit__(self, kind, error, traceback):
        await self.crash_supervisor()
        level, self._logger.handlers, self._logger.propagate = self._logging_before
        self._logger.setLevel(level)
        if self.violations or error:
            reason = self.violations[0] if self.violations else repr(error)
            raise AssertionError("\n".join([reason, str(self.layout), *self.history])) from error

    def note(self, text):
        self.history.append(f"{self._loop.time():8.3f} {text}")

    def violate(self, text):
        self.violations.append(text)
        self.note(f"VIOLATION: {text}")

    def emit(self, record):
        if not self._cluster.has_crashed:
            self.note(f"  log: {record.getMessage()}")
            if record.levelno >= logging.ERROR:
                self.violate(f"the supervisor met a bug: {self.format(record)}")

    def start_supervisor(self):
        self._cluster = FakeCluster(self.machines)
        model, settings = self.layout.model(), self.layout.settings()
        self.supervisor = Supervisor(model, settings, self._cluster, self._loop.time, self._plan)
        publisher = self.supervisor._reconciler.publisher
        publish = publisher.publish

        def publish_and_check(table):
            self._check_coverage(table)
            self.table = table
            self.check(f"table {table.version} was published")
            publish(table)

        publisher.publish = publish_and_check
        self._router = asyncio.create_task(self._route())

    async def crash_supervisor(self):
        """Ends every other task, with no effect on the cluster. That includes calls to it."""
        self._cluster.has_crashed = True
        self.table = self.router_table = None
        while tasks := asyncio.all_tasks() - {asyncio.current_task()}:
            for task in tasks:
                task.cancel()
            await asyncio.sleep(0)

    def check(self, after):
        """No expert is freed while in use: it is loaded if held, and held if routed to."""
        for actor in self.machines.alive():
            if actor.store and (gone := actor.held - actor.store.loaded):
                self.violate(f"after {after}, actor {actor.id} holds freed experts {gone}")
        for whose, table in ("published", self.table), ("router's", self.router_table):
            for actor, routed in _routes(table):
                if actor.is_alive and (gone := routed - actor.held):
                    self.violate(
                        f"after {after}, the {whose} table {table.version} sends experts {gone} "
                        f"to actor {actor.id}, which does not hold them"
                    )

    def _check_coverage(self, table):
        """An expert may lose its last route only through a fault of an actor that has it."""
        if self.table is None:
            return
        late = {info.handle for info in table.actors if info.state == "late"}
        faulty = [a for a, _ in _routes(self.table) if a.store and (a in late or not a.is_alive)]
        lost = self.table.placement.any(axis=0) & ~table.placement.any(axis=0)
        for expert in expert_set(lost):
            if not any(expert in actor.store.loaded for actor in faulty):
                self.violate(f"table {table.version} has no actor for expert {expert}")

    def flaw(self):
        """Why the pool is not whole, or None if it is."""
        table, alive = self.table, self.machines.alive()
        if table is None or self.router_table is not table:
            return "the router lacks the latest table"
        if any(actor.is_frozen or actor.running_call for actor in alive):
            return "an actor is frozen or busy"
        if {info.handle for info in table.actors} != set(alive):
            return "the table's actors are not those that are alive"
        if [info.state for info in table.actors] != ["ready"] * table.facts.wanted_actors:
            return "the ready actors are not as many as are wanted"
        if table.problem:
            return table.problem
        for actor, routed in _routes(table):
            if not routed == actor.held == actor.store.loaded:
                return f"actor {actor.id} has other experts than the table sends to it"
        stores = [actor.store for actor in alive]
        slots = {store: min(stores.count(store) * self.layout.slots, EXPERTS) for store in stores}
        copies = max(1, min(self.layout.replicas, sum(slots.values()) // EXPERTS))
        for expert in range(self.layout.layers * EXPERTS):
            if sum(expert in store.loaded for store in slots) < copies:
                return f"expert {expert} has fewer than {copies} copies"
        for store, room in slots.items():
            if len(store.loaded) > room * self.layout.layers:
                return f"{store.name} is over its budget"
        return None

    async def until_whole(self, commands=()):
        """Waits until the pool is whole, and `commands` have had their answers."""
        deadline = self._loop.time() + _RECOVERY_SECONDS
        while not self.violations:
            if self._router.done():
                self._router.result()
            flaw = self.flaw() if all(each.done() for each in commands) else "a command still waits"
            if flaw is None:
                return
            if self._loop.time() > deadline:
                self.violate(f"the pool did not become whole: {flaw}")
            await asyncio.sleep(0.25)

    async def _route(self):
        """A router, which takes a while to start using each table that it gets."""
        while True:
            reply = await self.supervisor.poll("router", self._router_version, None, {})
            if self.router_pause:
                seconds, self.router_pause = self.router_pause, 0.0
                if seconds >= 1:  # the supervisor may stop waiting for it
                    self.router_table = None
                await asyncio.sleep(seconds)
            elif reply.table:
                await asyncio.sleep(self._random.choice([0.002, 0.002, 0.002, 0.15]))
                self.router_table, self._router_version = reply.table, reply.table.version
            elif self.table and self.table.version == self._router_version:
                self.router_table = self.table

    async def _plan(self, loads, stores, current, copies):
        await asyncio.sleep(0.02)
        return self.planner(loads, stores, current, copies)

    def _random_placement(self, loads, stores, current, copies):
        """Any valid placement. It is quicker than a good one, and makes far more moves."""
        placement = np.zeros_like(current)
        for layer in range(len(loads)):
            turns = self._random.sample(range(EXPERTS), EXPERTS) * copies
            order = self._random.sample(range(len(stores)), len(stores))
            counts = dict.fromkeys(order, 0)
            while sum(counts.values()) < len(turns):
                store = self._random.choice(order)
                if counts[store] < min(stores[store].slots, EXPERTS):
                    counts[store] += 1
            for store, count in counts.items():  # a run of at most EXPERTS turns has no twins
                for _ in range(count):
                    placement[store, layer, turns.pop()] = True
        return placement


def _routes(table):
    """Each of a table's actors, with the experts that are sent to it."""
    if table is None:
        return []
    rows = zip(table.actors, table.placement, strict=True)
    return [(info.handle, expert_set(experts)) for info, experts in rows]
