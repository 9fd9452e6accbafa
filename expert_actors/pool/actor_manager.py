"""Starts the actors' processes, listens for their pulse, and ends them."""

import asyncio
import logging
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from expert_actors.actor import remote_actor_class
from expert_actors.failures import explain
from expert_actors.nodes import devices_by_node, live_nodes
from expert_actors.pool.futures import as_future
from expert_actors.pool.reservations import Reservation, is_crowded, reserve_cpu, reserve_gpu
from expert_actors.pool.same_bits import require_same_bits
from expert_actors.pool.state import PoolState
from expert_actors.table import ActorInfo, Heartbeat, PoolSettings, State
from moeray.checkpoint.served_model import ServedModel
from moeray.errors import MoerayError, StartupError

logger = logging.getLogger(__name__)

HEARTBEAT_SECONDS = 0.5
_NAME_PREFIX = "expert-"
_LATE_SECONDS = 1.0
_DEAD_SECONDS = 10.0
_DEAD_SECONDS_WHILE_STARTING = 60.0  # loading libraries holds the GIL, at a low priority
_SHORT_LIFE_SECONDS = 10.0
_LONGEST_BACK_OFF_SECONDS = 30.0
_AVOID_SECONDS = 120.0
_START_ATTEMPTS = 3


def back_off(failures: int) -> float:
    """The pause before the next try: none at first, then 0.5 s, 1 s, 2 s and so on."""
    return min(0.25 * 2.0 ** min(failures, 10), _LONGEST_BACK_OFF_SECONDS) if failures else 0.0


@dataclass(eq=False)
class Actor:
    id: int
    handle: Any
    reservation: Reservation
    info: ActorInfo | None = None  # None until its process first answers
    replaces: int | None = None
    started_at: float = 0.0
    silence: float = 0.0
    progress: int = 0  # as its last heartbeat gave it
    stall: float = 0.0  # seconds for which that has not changed
    load: asyncio.Future[None] | None = None  # its latest
    kill_reason: str | None = None  # why the supervisor ends it
    totals: tuple[int, float] | None = None  # its work and busy seconds
    task: asyncio.Task[None] | None = None

    @property
    def state(self) -> State:
        if self.info is None or self.info.state == "starting":
            return "starting"
        if self.silence >= _LATE_SECONDS:
            return "late"
        return self.info.state

    @property
    def has_started(self) -> bool:
        return self.state != "starting"

    @property
    def is_draining(self) -> bool:
        """Whether it is to leave the pool, even if it is late just now."""
        return self.info is not None and self.info.state == "draining"

    @property
    def store(self) -> str:
        return self.info.store if self.info else ""

    @property
    def is_loading(self) -> bool:
        return self.load is not None and not self.load.done()

    @property
    def label(self) -> str:
        """Which actor it is and where, for the log."""
        if self.info is None:
            return f"{self.id} (on node {self.reservation.node[:8]})"
        device = f", {self.info.device}" if self.has_started else ""
        return f"{self.id} (pid {self.info.pid} on {self.info.address}{device})"


class ActorManager:
    def __init__(self, model: ServedModel, settings: PoolSettings, state: PoolState) -> None:
        self.actors: dict[int, Actor] = {}
        self.interrupted = asyncio.Event()  # an actor has died or fallen silent
        self.failure: MoerayError | None = None  # why the last start failed, until it is taken
        self._model = model
        self._settings = settings
        self._state = state
        self._joining = asyncio.Lock()
        self._avoided_until: dict[str, float] = {}
        self._failed_nodes: set[str] = set()  # nodes where the last start failed
        self._short_lives = self._failed_starts = 0
        self._next_start = 0.0
        self._unreplaced: list[int] = []  # lost actors
        self._has_no_device = False

    @property
    def wanted(self) -> int:
        return self._state.wanted_actors

    def adopt(self) -> None:
        """Take over from an earlier supervisor. Those it had not finished starting are ended."""
        running = running_actors(self._settings.namespace)
        self._state.actors = {n: info for n, info in self._state.actors.items() if n in running}
        for number, handle in running.items():
            self._state.next_id = max(self._state.next_id, number + 1)
            if info := self._state.actors.get(number):
                self._watch(Actor(number, handle, Reservation(info.node_id, info.gpu_rank), info))
            else:
                ray.kill(handle)

    def in_state(self, *states: State) -> list[Actor]:
        return [actor for actor in self.actors.values() if actor.state in states]

    def answering(self, store: str | None = None) -> list[Actor]:
        actors = self.in_state("ready", "draining")
        return [actor for actor in actors if store in (None, actor.store)]

    def infos(self, *states: State) -> list[ActorInfo]:
        return [actor.info for actor in self.in_state(*states) if actor.info]

    def staying(self) -> list[Actor]:
        return [actor for actor in self.actors.values() if not actor.is_draining]

    def for_table(self) -> tuple[ActorInfo, ...]:
        """Every actor whose process has answered, as routers see it."""
        return tuple(
            replace(actor.info, handle=actor.handle, state=actor.state)
            for actor in self.actors.values()
            if actor.info
        )

    def set_draining(self, actor: Actor, draining: bool) -> None:
        """Mark an actor that has started as one that is to leave, or to stay after all."""
        assert actor.info
        actor.info = replace(actor.info, state="draining" if draining else "ready")
        if actor.id in self._state.actors:
            self._state.actors[actor.id] = actor.info

    def start_missing(self) -> None:
        """Start the actors that are missing."""
        while len(self.staying()) < self.wanted:
            if time.monotonic() < self._next_start:
                return
            try:
                reservation = self._reserve()
            except StartupError as error:
                if self._state.version and not self._has_no_device:
                    logger.warning("An actor cannot be started: %s", error)
                self.failure, self._has_no_device = error, True
                return
            # Ray may start actors in any order, and two small shares could spoil a GPU's large one.
            unscheduled = (a.reservation for a in self.actors.values() if a.info is None)
            if any(
                p.node == reservation.node and p.num_gpus > reservation.num_gpus > 0
                for p in unscheduled
            ):
                return
            number, self._state.next_id = self._state.next_id, self._state.next_id + 1
            actor_class = remote_actor_class().options(
                name=f"{_NAME_PREFIX}{number}",
                namespace=self._settings.namespace,
                lifetime="detached",  # it must outlive this supervisor
                num_cpus=0,  # actors take turns on the same cores as the router
                num_gpus=reservation.num_gpus,
                label_selector={"ray.io/node-id": reservation.node},
                enable_task_events=False,  # they would slow every object-store hop
            )
            handle = actor_class.remote(
                self._model, reservation.num_gpus > 0, self._settings.namespace
            )
            replaces = self._unreplaced.pop(0) if self._unreplaced else None
            self._watch(Actor(number, handle, reservation, replaces=replaces))
        self._unreplaced, self._has_no_device = [], False

    def remove(self, actor: Actor) -> None:
        """Leave an actor out of the next table. Its process is the caller's to end."""
        del self.actors[actor.id]
        self._state.actors.pop(actor.id, None)
        if actor.task and actor.task is not asyncio.current_task():
            actor.task.cancel()

    def kill(self, number: int, kill_reason: str) -> None:
        """End an actor, which is then replaced like any that died."""
        if (actor := self.actors.get(number)) and not actor.kill_reason:
            actor.kill_reason = kill_reason
            ray.kill(actor.handle)

    def misplaced(self) -> ActorInfo | None:
        """An actor that shares its device, though another is emptier, as after a node joins."""
        for on_gpu in False, True:
            infos = [info for info in self.infos("ready") if (info.gpu_rank is not None) == on_gpu]
            fit = (n for n in devices_by_node(on_gpu).items() if n[0] not in self._failed_nodes)
            devices = {node: count for node, count in fit if not self._avoided(node)}
            if is_crowded(locations := [info.location for info in infos], devices):
                counts = Counter(locations)
                return max(infos, key=lambda s: (counts[s.location], s.gpu_rank or 0, s.id))
        return None

    def _reserve(self) -> Reservation:
        staying, wanted = [actor.reservation for actor in self.staying()], self._state.cpu_actors
        if wanted is None or sum(not reservation.num_gpus for reservation in staying) < wanted:
            nodes = devices_by_node(gpus=False) or [ray.get_runtime_context().get_node_id()]
            return reserve_cpu(nodes, staying, self._avoided)
        taken = [actor.reservation for actor in self.actors.values()]
        return reserve_gpu(devices_by_node(gpus=True), taken, self._avoided)

    def _avoided(self, node: str) -> float:
        """Until when it is tried last, because a start failed there or an actor fell silent."""
        until = self._avoided_until.get(node, 0.0)
        return until if until > time.monotonic() else 0.0

    def _watch(self, actor: Actor) -> None:
        self.actors[actor.id] = actor
        actor.task = asyncio.create_task(self._supervise(actor))

    async def _supervise(self, actor: Actor) -> None:
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._heartbeat(actor))
                if not actor.has_started:
                    await self._start(actor)
        except* (RayError, MoerayError) as group:
            (error, *_) = group.exceptions
            if self._state.version:  # before that, the server's start fails with this error
                logger.warning("Actor %s is lost: %s.", actor.label, _cause_of_loss(actor, error))
            if not actor.has_started or not self._state.version:
                self._start_failed(actor, error)
            elif actor.silence:  # its node may be gone, which Ray takes longer to notice
                self._avoided_until[actor.reservation.node] = time.monotonic() + _AVOID_SECONDS
        lived = time.monotonic() - actor.started_at if actor.has_started else 0.0
        self._short_lives = self._short_lives + 1 if lived < _SHORT_LIFE_SECONDS else 0
        self._next_start = time.monotonic() + back_off(self._short_lives)
        if actor in self.staying():
            self._state.restarts += 1
            self._unreplaced.append(actor.id)
        self.remove(actor)
        ray.kill(actor.handle)
        self.interrupted.set()

    def _start_failed(self, actor: Actor, error: BaseException) -> None:
        """A process that merely died may have been unlucky, so it gets a few more chances."""
        self._avoided_until[actor.reservation.node] = time.monotonic() + _AVOID_SECONDS
        self._failed_nodes.add(actor.reservation.node)
        self._failed_starts += 1
        attempts = _START_ATTEMPTS if self._state.version else 1
        if isinstance(error, RayTaskError | StartupError) or self._failed_starts >= attempts:
            self.failure = explain(error)

    async def _start(self, actor: Actor) -> None:
        info = await actor.handle.describe.remote(actor.id)
        actor.info = info = replace(info, gpu_rank=actor.reservation.gpu_rank)
        await actor.handle.prepare.remote(urgent=not self._state.version)
        async with self._joining:  # or two might each make their node's store
            infos = self._state.actors.values()
            stores = [s.store_address for s in infos if s.location == (info.node_id, "cpu")]
            shared = stores if self._settings.share_experts else []
            info = await actor.handle.join.remote(info, shared)
        if not self._settings.mixed_devices:
            require_same_bits(info.kernels, [s.kernels for s in self._state.actors.values()])
        actor.info = self._state.actors[actor.id] = info
        self._failed_nodes.discard(info.node_id)
        actor.started_at, actor.silence, self._failed_starts = time.monotonic(), 0.0, 0
        if actor.replaces is not None:
            logger.info("Actor %s replaces actor %d.", actor.label, actor.replaces)

    async def _heartbeat(self, actor: Actor) -> None:
        """Silence is counted in waits, so a pause of this process is not held against the actor."""
        ping = actor.handle.ping.options(max_task_retries=-1)  # a network error is only silence
        while True:
            reply = as_future(ping.remote())
            while not (await asyncio.wait([reply], timeout=HEARTBEAT_SECONDS))[0]:
                self._note_silence(actor)
            self._note_heartbeat(actor, reply.result())
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _note_silence(self, actor: Actor) -> None:
        before = actor.state
        actor.silence += HEARTBEAT_SECONDS
        if actor.state != before:
            logger.warning("Actor %s is late: silent for %g s.", actor.label, actor.silence)
            self.interrupted.set()
        if not actor.has_started and actor.silence < _DEAD_SECONDS:
            self._state.repair.note_activity()  # a process cannot answer as it loads libraries
        if actor.silence >= (_DEAD_SECONDS if actor.has_started else _DEAD_SECONDS_WHILE_STARTING):
            waits = actor.reservation.num_gpus and not actor.info
            hint = ", and other work on the cluster may hold its GPU" if waits else ""
            _give_up(actor, f"was silent for {actor.silence:g} s{hint}")

    def _note_heartbeat(self, actor: Actor, heartbeat: Heartbeat) -> None:
        if actor.state == "late":
            logger.info("Actor %s answers again, after %g s.", actor.label, actor.silence)
        actor.totals, actor.silence = (heartbeat.work, heartbeat.busy_seconds), 0.0
        if heartbeat.progress != actor.progress:
            actor.progress, actor.stall = heartbeat.progress, 0.0
            self._state.repair.note_activity()
            return
        actor.stall += HEARTBEAT_SECONDS
        if not actor.has_started and self._state.version:
            # It may be waiting for a kernel that another actor of its node compiles.
            stall = min(
                a.stall
                for a in self.in_state("starting")
                if a.reservation.node == actor.reservation.node
            )
            if stall >= max(_DEAD_SECONDS_WHILE_STARTING, self._settings.failover_timeout):
                _give_up(actor, f"got no further with its start for {stall:g} s")


def _give_up(actor: Actor, fault: str) -> NoReturn:
    actor.kill_reason = actor.kill_reason or f"it {fault}"
    raise MoerayError(f"Actor {actor.id} {fault}.")


def _cause_of_loss(actor: Actor, error: BaseException) -> str:
    if actor.kill_reason:
        return actor.kill_reason
    if isinstance(error, OutOfMemoryError):
        return "Ray ended it, because its node ran out of memory"
    if isinstance(error, RayActorError):
        return "its process ended" if actor.reservation.node in live_nodes() else "its node is gone"
    reason = str(explain(error)).rstrip(".")
    return reason if actor.has_started else f"it could not start. {reason}"


def running_actors(namespace: str) -> dict[int, Any]:
    """The handles of a pool's actors, by id."""
    handles = {}
    named: list[Any] = ray.util.list_named_actors(all_namespaces=True)
    for name in (entry["name"] for entry in named if entry["namespace"] == namespace):
        if name.startswith(_NAME_PREFIX):
            with suppress(ValueError):  # it has just died
                handles[int(name.removeprefix(_NAME_PREFIX))] = ray.get_actor(name, namespace)
    return dict(sorted(handles.items()))
