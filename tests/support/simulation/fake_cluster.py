"""Nodes, actors and stores in one process, which behave as Ray's and `ExpertActor` do.

An expert is its index in the flattened [layers, experts] grid, and has no weights.
"""

import asyncio
import random
from collections import deque
from dataclasses import dataclass, field, replace

import numpy as np

from expert_actors.pool.errors import ActorLost, ActorRaised
from expert_actors.table import ActorInfo, Heartbeat

MEMORY = 1 << 50  # of a node and of a GPU; only an actor's own budget limits it
_DEATH_NOTICE_SECONDS = 0.02


def expert_set(mask):
    return set(np.flatnonzero(mask).tolist())


@dataclass(eq=False)
class FakeStore:
    """What an `ExpertStore` has: its filled slots, its newest version, and its lock."""

    name: str
    loaded: set = field(default_factory=set)
    version: int = 0
    fillers: set = field(default_factory=set)  # the actors that have its shared lock


class FakeActor:
    """An actor's process. Each call is a generator, which yields the seconds that it takes."""

    def __init__(self, machines, actor_id, reservation, device):
        self.id, self.reservation, self.device = actor_id, reservation, device
        self.is_alive = True
        self.is_frozen = False
        self.is_known_dead = False  # to the cluster, which takes a while to notice
        self.store = None
        self.held = set()
        self.failing_loads = 0  # how many of its next loads fail
        self.hang_seconds = 0.0  # for which its next load hangs
        self._machines = machines
        self._loop = asyncio.get_running_loop()
        self._random = random.Random(machines.seed * 1000 + actor_id)
        self._calls = deque()  # of (name, future, generator); the first is running
        self._is_paused = False  # the running call has reached the freeze
        self._pings = []
        self._abandoned = set()
        self._progress = 0

    @property
    def running_call(self):
        return self._calls[0][0] if self._calls and self.is_alive else None

    def freeze(self):
        self.is_frozen = True

    def thaw(self):
        self.is_frozen = False
        if self.is_alive:
            pings, self._pings = self._pings, []
            for reply in pings:
                _resolve(reply, self._heartbeat())
            if self._is_paused:
                self._is_paused = False
                self._advance()

    def die(self, noticed_after=_DEATH_NOTICE_SECONDS):
        self.is_alive = False
        if self.store:
            self.store.fillers.discard(self)
        self._loop.call_later(noticed_after, self._fail_calls)

    def ping(self):
        reply = self._loop.create_future()
        if self.is_known_dead:
            _fail(reply, ActorLost(RuntimeError("it has died")))
        elif self.is_frozen or not self.is_alive:
            self._pings.append(reply)
        else:
            reply.set_result(self._heartbeat())
        return reply

    def abandon(self, load_id):
        self._abandoned.add(load_id)

    def call(self, name, *arguments):
        future = self._loop.create_future()
        if self.is_known_dead:
            _fail(future, ActorLost(RuntimeError("it has died")))
            return future
        self._calls.append((name, future, getattr(self, f"_{name}")(*arguments)))
        if len(self._calls) == 1:
            self._loop.call_later(self._latency(), self._advance)
        self._machines.on_call(name, self)
        return future

    def _advance(self):
        """Runs the first call up to its next wait."""
        if not self.is_alive:
            return
        if self.is_frozen:
            self._is_paused = True
            return
        _, future, call = self._calls[0]
        try:
            self._loop.call_later(next(call), self._advance)
            return
        except StopIteration as end:
            _resolve(future, end.value)
        except OSError as error:
            _fail(future, ActorRaised(error))
        self._calls.popleft()
        if self._calls:
            self._loop.call_later(self._latency(), self._advance)

    def _fail_calls(self):
        self.is_known_dead = True
        for future in self._pings + [future for _, future, _ in self._calls]:
            _fail(future, ActorLost(RuntimeError("it has died")))

    def _latency(self):
        return self._random.uniform(0.001, 0.01)

    def _heartbeat(self):
        return Heartbeat(0, 0.0, self._progress)

    def _describe(self, actor_id):
        yield self._random.uniform(0.02, 0.2)
        node = self.reservation.node
        return ActorInfo(actor_id, actor_id, node, node, cores=8, node_memory=MEMORY)

    def _prepare(self, urgent):
        yield self._random.uniform(0.02, 0.2)
        self._progress += 1

    def _join(self, info, stores):
        names = {store.name for store in stores} if self.device == "cpu" else ()
        joinable = [a.store for a in self._machines.alive() if a.store and a.store.name in names]
        self.store = joinable[0] if joinable else FakeStore(f"store-{self.id}")
        yield self._latency()
        gpu_memory = 0 if self.device == "cpu" else MEMORY
        started = {"device": self.device, "gpu_memory": gpu_memory, "store": self.store.name}
        return replace(info, state="ready", **started)

    def _load(self, experts, version, urgent, load_id):
        store, experts = self.store, sorted(expert_set(experts))
        store.fillers.add(self)
        store.version = max(store.version, version)
        try:
            for half in experts[::2], experts[1::2]:
                if load_id in self._abandoned:
                    raise InterruptedError("The load is no longer wanted.")
                yield self._random.uniform(0.01, 0.1)
                store.loaded.update(half)
                self._progress += 1
                if self.hang_seconds:
                    seconds, self.hang_seconds = self.hang_seconds, 0.0
                    yield seconds
                if self.failing_loads:
                    self.failing_loads -= 1
                    raise OSError("The disk has failed.")
        finally:
            store.fillers.discard(self)

    def _hold(self, experts, threads):
        self.held = expert_set(experts)
        self._machines.on_change(f"actor {self.id} was told what to hold")
        yield self._latency()

    def _keep_only(self, experts, version):
        while self.store.fillers:
            yield 0.1
        if version >= self.store.version:
            self.store.loaded &= expert_set(experts)
            self._machines.on_change(f"actor {self.id} freed experts")
        yield self._latency()


class FakeMachines:
    """The nodes and their processes, which outlive any supervisor."""

    def __init__(self, seed, nodes, gpus_per_node):
        self.seed = seed
        self.nodes = {}
        self.actors = {}
        self.saved_state = None
        self.device_request = None
        self.on_call = lambda name, actor: None  # a call has been sent
        self.on_change = lambda what: None  # an actor holds, or a store has, other experts
        self._gpus_per_node = gpus_per_node
        self._nodes_added = 0
        self._lost_nodes = {}  # when the cluster notices each
        for _ in range(nodes):
            self.add_node()

    def alive(self):
        return [actor for actor in self.actors.values() if actor.is_alive]

    def add_node(self):
        gpus = {"GPU": self._gpus_per_node} if self._gpus_per_node else {}
        self.nodes[f"node-{self._nodes_added}"] = {"CPU": 8} | gpus
        self._nodes_added += 1

    def lose_node(self, node, noticed_after):
        """Until the cluster notices, it still lists the node, whose actors are only silent."""
        loop = asyncio.get_running_loop()
        self._lost_nodes[node] = loop.time() + noticed_after
        loop.call_later(noticed_after, self.nodes.pop, node, None)
        for actor in self.alive():
            if actor.reservation.node == node:
                actor.die(noticed_after)

    def start(self, actor_id, reservation):
        assert actor_id not in self.actors or not self.actors[actor_id].is_alive
        actor = FakeActor(self, actor_id, reservation, self._device_for(reservation))
        self.actors[actor_id] = actor
        if reservation.node in self._lost_nodes:
            now = asyncio.get_running_loop().time()
            actor.die(max(self._lost_nodes[reservation.node] - now, 0))
        return actor

    def _device_for(self, reservation):
        """Two actors of one rank do not fit on a GPU."""
        if not reservation.on_gpu:
            return "cpu"
        taken = {actor.device for actor in self.alive() if actor.reservation == reservation}
        return min({f"gpu:{number}" for number in range(self._gpus_per_node)} - taken)


class FakeCluster:
    """Implements `Cluster` for one supervisor. Once that has crashed, it changes nothing more."""

    def __init__(self, machines):
        self.has_crashed = False
        self._machines = machines

    def start_actor(self, actor_id, reservation):
        assert not self.has_crashed
        return FakeClient(self, self._machines.start(actor_id, reservation))

    def running_actors(self):
        actors = self._machines.actors.values()
        return {actor.id: FakeClient(self, actor) for actor in actors if not actor.is_known_dead}

    def nodes(self):
        return dict(self._machines.nodes)

    def own_node(self):
        return "node-0"

    def available_memory(self):
        return MEMORY

    def save_state(self, state):
        if not self.has_crashed:
            self._machines.saved_state = state

    def load_state(self):
        return self._machines.saved_state

    async def request_devices(self, gpus, cores):
        self._machines.device_request = gpus, cores
        return True

    def withdraw_device_request(self):
        if not self.has_crashed:
            self._machines.device_request = None


class FakeClient:
    """Implements `ActorClient`."""

    def __init__(self, cluster, actor):
        self.handle = actor
        self.ping = actor.ping
        self._cluster = cluster

    def describe(self, actor_id):
        return self._call("describe", actor_id)

    def prepare(self, urgent):
        return self._call("prepare", urgent)

    def join(self, info, stores):
        return self._call("join", info, stores)

    def load(self, experts, version, urgent, load_id):
        return self._call("load", experts, version, urgent, load_id)

    def hold(self, experts, threads):
        return self._call("hold", experts, threads)

    def keep_only(self, experts, version):
        return self._call("keep_only", experts, version)

    def abandon(self, load_id):
        if not self._cluster.has_crashed:
            self.handle.abandon(load_id)

    def kill(self):
        """Ray takes 5 s to end a frozen process. Here, that one never runs again meanwhile."""
        if not self._cluster.has_crashed and self.handle.is_alive:
            self.handle.die(5.0 if self.handle.is_frozen else _DEATH_NOTICE_SECONDS)

    def _call(self, name, *arguments):
        if self._cluster.has_crashed:
            return asyncio.get_running_loop().create_future()
        return self.handle.call(name, *arguments)


def _resolve(future, value):
    if not future.done():
        future.set_result(value)


def _fail(future, error):
    if not future.done():
        future.set_exception(error)
        future.exception()  # as with Ray's calls, nothing is logged if nobody waits
