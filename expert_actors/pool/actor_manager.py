"""Starts the actors' processes, replaces those that are lost, and ends them."""

import asyncio
import logging
from collections import Counter
from dataclasses import replace

from expert_actors.pool.cluster import Clock, Cluster, devices_by_node
from expert_actors.pool.errors import (
    ActorLost,
    ActorOutOfMemory,
    ActorRaised,
    ClusterError,
    user_error,
)
from expert_actors.pool.heartbeat import HeartbeatMonitor
from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.reservations import Reservation, is_crowded, reserve_cpu, reserve_gpu
from expert_actors.pool.same_bits import require_same_bits
from expert_actors.pool.state import PoolState
from expert_actors.table import ActorInfo, PoolSettings, State
from moeray.errors import MoerayError, StartupError

logger = logging.getLogger(__name__)

_SHORT_LIFE_SECONDS = 10.0
_LONGEST_BACK_OFF_SECONDS = 30.0
_AVOID_SECONDS = 120.0
_START_ATTEMPTS = 3


def back_off(failures: int) -> float:
    """The pause before the next try: none at first, then 0.5 s, 1 s, 2 s and so on."""
    if not failures:
        return 0.0
    return min(0.25 * 2.0 ** min(failures, 10), _LONGEST_BACK_OFF_SECONDS)


class ActorManager:
    """Owns the set of actors. Each has a task that starts it, and removes it once it is lost."""

    def __init__(
        self, settings: PoolSettings, state: PoolState, cluster: Cluster, clock: Clock
    ) -> None:
        self.actors: dict[int, ManagedActor] = {}
        self.interrupted = asyncio.Event()  # set to cancel the change that is under way
        self.failure: MoerayError | None = None  # why the last start failed, until it is reported
        self._settings = settings
        self._state = state
        self._cluster = cluster
        self._clock = clock
        self._monitor = HeartbeatMonitor(
            self.actors, state, self.interrupted, settings.failover_timeout
        )
        self._joining = asyncio.Lock()
        self._avoided_until: dict[str, float] = {}
        self._failed_nodes: set[str] = set()  # where the last start failed
        self._short_lives = 0  # in a row
        self._failed_starts = 0  # in a row
        self._next_start = 0.0
        self._unreplaced: list[int] = []  # lost actors
        self._has_no_device = False

    @property
    def wanted(self) -> int:
        return self._state.wanted_actors

    def in_state(self, *states: State) -> list[ManagedActor]:
        return [actor for actor in self.actors.values() if actor.state in states]

    def infos(self, *states: State) -> list[ActorInfo]:
        return [actor.info for actor in self.in_state(*states) if actor.info]

    def answering(self, store: str | None = None) -> list[ManagedActor]:
        """The actors that have started and are not late: all of them, or those of one `store`."""
        actors = self.in_state("ready", "draining")
        if store is None:
            return actors
        return [actor for actor in actors if actor.store == store]

    def staying(self) -> list[ManagedActor]:
        """The actors that count towards the wanted size."""
        return [actor for actor in self.actors.values() if not actor.is_draining]

    def for_table(self) -> tuple[ActorInfo, ...]:
        """Every actor whose process has answered, as routers see it."""
        return tuple(
            replace(actor.info, handle=actor.client.handle, state=actor.state)
            for actor in self.actors.values()
            if actor.info
        )

    def adopt(self) -> None:
        """Takes over from an earlier supervisor. Actors that it was still starting are ended."""
        state, running = self._state, self._cluster.running_actors()
        state.actors = {info.id: info for info in state.actors.values() if info.id in running}
        for actor_id, client in running.items():
            state.next_id = max(state.next_id, actor_id + 1)
            if info := state.actors.get(actor_id):
                reservation = Reservation(info.node_id, info.gpu_rank)
                actor = ManagedActor(actor_id, client, reservation, info)
                actor.watch_backlog()
                self._add(actor)
            else:
                client.kill()

    def start_missing(self) -> None:
        """Starts actors until the pool has the wanted number, or until the next has to wait."""
        while len(self.staying()) < self.wanted:
            if self._clock() < self._next_start:
                return
            try:
                reservation = self._reserve()
            except StartupError as error:
                if self._state.has_served and not self._has_no_device:
                    logger.warning("An actor cannot be started: %s", error)
                self.failure, self._has_no_device = error, True
                return
            if self._waits_for_larger_fraction(reservation):
                return
            actor_id = self._state.next_id
            self._state.next_id += 1
            client = self._cluster.start_actor(actor_id, reservation)
            replaces = self._unreplaced.pop(0) if self._unreplaced else None
            self._add(ManagedActor(actor_id, client, reservation, replaces=replaces))
        self._unreplaced, self._has_no_device = [], False

    def set_draining(self, actor: ManagedActor, draining: bool) -> None:
        """Marks an actor that has started as one that is to leave, or to stay after all."""
        assert actor.info
        actor.info = replace(actor.info, state="draining" if draining else "ready")
        if actor.id in self._state.actors:
            self._state.actors[actor.id] = actor.info

    def remove(self, actor: ManagedActor) -> None:
        """Leaves an actor out of the next table. The caller has to end its process."""
        del self.actors[actor.id]
        self._state.actors.pop(actor.id, None)
        if actor.task and actor.task is not asyncio.current_task():
            actor.task.cancel()

    def kill(self, actor_id: int, reason: str) -> None:
        """Ends an actor, which is then replaced like any that died."""
        actor = self.actors.get(actor_id)
        if actor and not actor.kill_reason:
            actor.kill_reason = reason
            actor.client.kill()

    def misplaced(self) -> ManagedActor | None:
        """An actor that shares its device, though another is emptier, as after a node joins."""
        nodes = self._cluster.nodes()
        for on_gpu in False, True:
            infos = [info for info in self.infos("ready") if (info.gpu_rank is not None) == on_gpu]
            devices = {
                node: count
                for node, count in devices_by_node(nodes, on_gpu).items()
                if node not in self._failed_nodes and not self._avoided(node)
            }
            locations = [info.location for info in infos]
            if is_crowded(locations, devices):
                counts = Counter(locations)
                last = max(infos, key=lambda a: (counts[a.location], a.gpu_rank or 0, a.id))
                return self.actors[last.id]
        return None

    def _reserve(self) -> Reservation:
        nodes, cpu_actors = self._cluster.nodes(), self._state.cpu_actors
        on_cpus = [actor.reservation for actor in self.staying() if not actor.reservation.on_gpu]
        if cpu_actors is None or len(on_cpus) < cpu_actors:
            cpu_nodes = devices_by_node(nodes, gpus=False) or [self._cluster.own_node()]
            return reserve_cpu(cpu_nodes, on_cpus, self._avoided)
        taken = [actor.reservation for actor in self.actors.values()]
        return reserve_gpu(devices_by_node(nodes, gpus=True), taken, self._avoided)

    def _waits_for_larger_fraction(self, reservation: Reservation) -> bool:
        """Ray may start actors in any order, and small fractions could crowd out a large one."""
        if not reservation.on_gpu:
            return False
        unscheduled = (actor.reservation for actor in self.actors.values() if actor.info is None)
        return any(
            other.node == reservation.node and other.num_gpus > reservation.num_gpus
            for other in unscheduled
        )

    def _avoid(self, node: str) -> None:
        """Has `node` tried last for a while."""
        self._avoided_until[node] = self._clock() + _AVOID_SECONDS

    def _avoided(self, node: str) -> float:
        """Until when `node` is tried last, or 0 if it is not."""
        until = self._avoided_until.get(node, 0.0)
        return until if until > self._clock() else 0.0

    def _add(self, actor: ManagedActor) -> None:
        self.actors[actor.id] = actor
        actor.task = asyncio.create_task(self._supervise(actor))

    async def _supervise(self, actor: ManagedActor) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._monitor.heartbeat(actor))
                if not actor.has_started:
                    await self._start(actor)
        except* (ClusterError, MoerayError) as group:
            self._note_loss(actor, group.exceptions[0])
        self.remove(actor)
        actor.client.kill()
        self.interrupted.set()

    async def _start(self, actor: ManagedActor) -> None:
        info = await actor.client.describe(actor.id)
        actor.info = info = replace(info, gpu_rank=actor.reservation.gpu_rank)
        await actor.client.prepare(urgent=not self._state.has_served)
        async with self._joining:  # or two might each make their node's store
            stores = [
                other.store_address
                for other in self._state.actors.values()
                if self._settings.share_experts and other.location == (info.node_id, "cpu")
            ]
            info = await actor.client.join(info, stores)
        if not self._settings.mixed_devices:
            others = [other.kernels for other in self._state.actors.values()]
            require_same_bits(info.kernels, others)
        actor.info = self._state.actors[actor.id] = info
        actor.started_at, actor.silent_seconds = self._clock(), 0.0
        self._failed_nodes.discard(info.node_id)
        self._failed_starts = 0
        if actor.replaces is not None:
            logger.info("Actor %s replaces actor %d.", actor.label, actor.replaces)

    def _note_loss(self, actor: ManagedActor, error: BaseException) -> None:
        """Logs the loss, and decides where and how soon the replacement may start."""
        if self._state.has_served:  # before that, the server's start fails with this error
            logger.warning("Actor %s is lost: %s.", actor.label, self._cause_of_loss(actor, error))
        if not actor.has_started or not self._state.has_served:
            self._note_failed_start(actor, error)
        elif actor.silent_seconds:  # its node may be gone, which Ray takes longer to notice
            self._avoid(actor.reservation.node)

        now = self._clock()
        if actor.has_started and now - actor.started_at >= _SHORT_LIFE_SECONDS:
            self._short_lives = 0
        else:
            self._short_lives += 1
        self._next_start = now + back_off(self._short_lives)
        if not actor.is_draining:
            self._state.restarts += 1
            self._unreplaced.append(actor.id)

    def _note_failed_start(self, actor: ManagedActor, error: BaseException) -> None:
        """A process that merely died may have been unlucky, so it gets a few more attempts."""
        self._avoid(actor.reservation.node)
        self._failed_nodes.add(actor.reservation.node)
        self._failed_starts += 1
        attempts = _START_ATTEMPTS if self._state.has_served else 1
        if isinstance(error, ActorRaised | StartupError) or self._failed_starts >= attempts:
            self.failure = user_error(error)

    def _cause_of_loss(self, actor: ManagedActor, error: BaseException) -> str:
        if actor.kill_reason:
            return actor.kill_reason
        if isinstance(error, ActorOutOfMemory):
            return "Ray ended it, because its node ran out of memory"
        if isinstance(error, ActorLost):
            if actor.reservation.node in self._cluster.nodes():
                return "its process ended"
            return "its node is gone"
        reason = str(user_error(error)).rstrip(".")
        return reason if actor.has_started else f"it could not start. {reason}"
