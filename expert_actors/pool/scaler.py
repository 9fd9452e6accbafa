"""Decides how many actors the pool has, and which of them leave."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

import ray

from expert_actors.nodes import live_nodes
from expert_actors.pool.actor_manager import Actor, ActorManager
from expert_actors.pool.autoscaler import DeviceRequest
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.policy import autoscale
from expert_actors.pool.reservations import ACTORS_PER_GPU, no_gpu_left
from expert_actors.pool.state import PoolState
from expert_actors.table import ActorInfo, PoolSettings
from moeray.errors import Refused
from moeray.machine import PROCESS_BYTES, available_memory

logger = logging.getLogger(__name__)


class Scaler:
    """It only sets the size and marks those who leave. The supervisor makes the pool follow."""

    def __init__(
        self, settings: PoolSettings, state: PoolState, manager: ActorManager, capacity: Capacity
    ) -> None:
        self._settings = settings
        self._state = state
        self._manager = manager
        self._capacity = capacity
        self._request = DeviceRequest()

    @contextmanager
    def resizing(self, wanted: int, leaving: list[Actor]) -> Iterator[None]:
        """Set the size. If the wait in here fails or is cancelled, the earlier size returns."""
        if shortfall := self._shortfall(wanted, leaving):
            raise Refused(shortfall)
        state = self._state
        before = state.wanted_actors, state.cpu_actors, state.has_asked
        state.wanted_actors, self._manager.failure = wanted, None
        self.start_draining(leaving)
        self.ask_for_devices()
        try:
            yield
        except BaseException:
            have_left = leaving and not any(actor.id in self._manager.actors for actor in leaving)
            if not have_left:
                self._roll_back(*before)
            raise

    def review(self, utilizations: list[float]) -> None:
        """Add or remove one actor, if `--max-actors` is set and their busy time calls for it."""
        settings, size = self._settings, self._state.wanted_actors
        if not settings.max_actors or len(utilizations) != size:
            return
        wanted = autoscale(utilizations, settings.min_actors or 1, settings.max_actors)
        leaving = self.surplus(wanted)
        if wanted == size or self._shortfall(wanted, leaving):
            return
        infos, fewer = self._infos_without([]), self._infos_without(leaving)
        if leaving and not settings.min_actors and not self._capacity.keeps_room(infos, fewer):
            return
        self._state.wanted_actors = wanted
        text = "Scaling from %d to %d actors, because they were busy %.0f%% of the time."
        logger.info(text, size, wanted, 100 * sum(utilizations) / size)

    def ask_for_devices(self) -> None:
        """Machines cost money, so a pool that has never grown asks for none."""
        state = self._state
        wanted = state.wanted_actors
        state.has_asked |= wanted > self._settings.expert_actors
        if state.has_asked:
            state.save()
            cores = wanted if state.cpu_actors is None else state.cpu_actors
            self._request.set(wanted - cores, cores)

    def surplus(self, wanted: int) -> list[Actor]:
        """Who would go: those that do not serve, or else the newest of the most crowded device."""
        staying, leaving = self._manager.staying(), []
        while len(staying) > wanted:
            devices = {
                actor: actor.info.location if actor.info and actor.has_started else None
                for actor in staying
            }
            counts = Counter(devices.values())
            on_gpus = [actor for actor in staying if actor.reservation.num_gpus]
            on_cpus = [actor for actor in staying if actor not in on_gpus]
            candidates = on_gpus if len(on_gpus) > 1 else on_cpus or on_gpus  # keep one on a GPU
            leaving.append(
                max(candidates, key=lambda a: (a.state != "ready", counts[devices[a]], a.id))
            )
            staying.remove(leaving[-1])
        return leaving

    def start_draining(self, leaving: list[Actor]) -> None:
        for actor in leaving:
            if self._state.cpu_actors and not actor.reservation.num_gpus:
                self._state.cpu_actors -= actor in self._manager.staying()
            if actor.has_started:
                self._manager.set_draining(actor, True)
            else:
                self._manager.remove(actor)
                ray.kill(actor.handle)

    def _roll_back(self, wanted: int, cpu_actors: int | None, has_asked: bool) -> None:
        state = self._state
        if state.has_asked and not has_asked:
            self._request.withdraw()
        state.wanted_actors, state.cpu_actors, state.has_asked = wanted, cpu_actors, has_asked
        for actor in self._manager.in_state("draining", "late"):
            self._manager.set_draining(actor, False)
        state.placed_for.clear()
        self.ask_for_devices()

    def _shortfall(self, wanted: int, leaving: list[Actor]) -> str | None:
        if wanted < (fewest := self._settings.min_actors or 0):
            return f"That would leave fewer than the {fewest} actors of --min-actors."
        added = wanted - self._state.wanted_actors
        nodes = live_nodes().values()
        if added * PROCESS_BYTES > len(nodes) * available_memory():  # taking each to be like this
            return f"Too little memory for {added} more actors' processes."
        gpus, cpu_actors = int(sum(node.get("GPU", 0) for node in nodes)), self._state.cpu_actors
        if cpu_actors is not None and added > 0 and wanted > cpu_actors + ACTORS_PER_GPU * gpus:
            return no_gpu_left(gpus)
        infos = self._infos_without(leaving)
        return self._capacity.shortfall(infos, self._settings.expert_replicas) if leaving else None

    def _infos_without(self, leaving: list[Actor]) -> list[ActorInfo]:
        return [
            a.info for a in self._manager.staying() if a.info and a.has_started and a not in leaving
        ]
