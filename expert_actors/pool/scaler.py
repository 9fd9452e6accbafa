"""Decides how many actors the pool has, and which of them leave."""

import logging
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

from expert_actors.pool.actor_manager import ActorManager
from expert_actors.pool.autoscaler import DeviceRequest
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.cluster import Cluster, devices_by_node
from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.policy import autoscale
from expert_actors.pool.reservations import ACTORS_PER_GPU, no_gpu_left
from expert_actors.pool.state import PoolState
from expert_actors.table import ActorInfo, Location
from moeray.errors import Refused
from moeray.machine import PROCESS_BYTES

logger = logging.getLogger(__name__)


class Scaler:
    """Sets the wanted size, and marks the actors that leave. The reconciler does the rest."""

    def __init__(
        self, state: PoolState, manager: ActorManager, capacity: Capacity, cluster: Cluster
    ) -> None:
        self._settings = capacity.settings
        self._state = state
        self._manager = manager
        self._capacity = capacity
        self._cluster = cluster
        self._request = DeviceRequest(cluster)

    @contextmanager
    def resizing(self, wanted: int, leaving: list[ManagedActor]) -> Iterator[None]:
        """Sets the size. If the wait in the block fails or is cancelled, the old size returns."""
        if shortfall := self._shortfall(wanted, leaving):
            raise Refused(shortfall)
        state = self._state
        before = state.wanted_actors, state.cpu_actors, state.has_requested_devices
        state.wanted_actors = wanted
        self._manager.failure = None
        self.start_draining(leaving)
        self.request_devices()
        try:
            yield
        except BaseException:
            have_left = leaving and not any(actor.id in self._manager.actors for actor in leaving)
            if not have_left:
                self._roll_back(*before)
            raise

    def review(self, utilizations: list[float]) -> None:
        """Adds or removes one actor, if `--max-actors` is set and their busy time calls for it."""
        settings, size = self._settings, self._state.wanted_actors
        if not settings.max_actors or len(utilizations) != size:
            return
        wanted = autoscale(utilizations, settings.min_actors or 1, settings.max_actors)
        leaving = self.surplus(wanted)
        if wanted == size or self._shortfall(wanted, leaving):
            return
        if leaving and not settings.min_actors:
            now, fewer = self._started_without([]), self._started_without(leaving)
            if not self._capacity.keeps_room(now, fewer):
                return
        self._state.wanted_actors = wanted
        self.start_draining(leaving)
        text = "Scaling from %d to %d actors, because they were busy %.0f%% of the time."
        logger.info(text, size, wanted, 100 * sum(utilizations) / size)

    def request_devices(self) -> None:
        """Asks the autoscaler for a device for each actor.

        Machines cost money, so a pool that has never grown asks for none.
        """
        state = self._state
        if state.wanted_actors > self._settings.expert_actors:
            state.has_requested_devices = True
        if state.has_requested_devices:
            state.save(self._cluster)
            cores = state.wanted_actors if state.cpu_actors is None else state.cpu_actors
            self._request.set(gpus=state.wanted_actors - cores, cores=cores)

    def surplus(self, wanted: int) -> list[ManagedActor]:
        """The actors that would leave for the pool to have `wanted`."""
        staying, leaving = self._manager.staying(), []
        while len(staying) > wanted:
            actor = _first_to_leave(staying)
            staying.remove(actor)
            leaving.append(actor)
        return leaving

    def start_draining(self, leaving: list[ManagedActor]) -> None:
        """An actor that is still starting has nothing to hand over, and is ended at once."""
        for actor in leaving:
            if actor.is_draining:
                continue
            if self._state.cpu_actors and not actor.reservation.on_gpu:
                self._state.cpu_actors -= 1
            if actor.has_started:
                self._manager.set_draining(actor, True)
            else:
                self._manager.remove(actor)
                actor.client.kill()

    def _roll_back(self, wanted: int, cpu_actors: int | None, had_requested_devices: bool) -> None:
        state = self._state
        if state.has_requested_devices and not had_requested_devices:
            self._request.withdraw()
        state.wanted_actors, state.cpu_actors = wanted, cpu_actors
        state.has_requested_devices = had_requested_devices
        for actor in self._manager.actors.values():
            if actor.is_draining:
                self._manager.set_draining(actor, False)
        self.start_draining(self.surplus(wanted))  # or the next command would count on them
        state.placed_for.clear()
        state.save(self._cluster)
        self.request_devices()

    def _shortfall(self, wanted: int, leaving: list[ManagedActor]) -> str | None:
        """Why the pool cannot have `wanted` actors, without those `leaving`, if it cannot."""
        fewest = self._settings.min_actors or 0
        if wanted < fewest:
            return f"That would leave fewer than the {fewest} actors of --min-actors."
        added, nodes = wanted - self._state.wanted_actors, self._cluster.nodes()
        free_memory = len(nodes) * self._cluster.available_memory()  # if all are like this node
        if added * PROCESS_BYTES > free_memory:
            return f"Too little memory for {added} more actors' processes."
        gpus, cpu_actors = sum(devices_by_node(nodes, gpus=True).values()), self._state.cpu_actors
        if cpu_actors is not None and added > 0 and wanted > cpu_actors + ACTORS_PER_GPU * gpus:
            return no_gpu_left(gpus)
        if added >= 0 and not leaving:  # while actors are lost, it can shrink with none leaving
            return None
        remaining = self._started_without(leaving)
        return self._capacity.shortfall(remaining, self._settings.expert_replicas)

    def _started_without(self, leaving: list[ManagedActor]) -> list[ActorInfo]:
        actors = (actor for actor in self._manager.staying() if actor not in leaving)
        return [actor.info for actor in actors if actor.info and actor.has_started]


def _first_to_leave(actors: list[ManagedActor]) -> ManagedActor:
    """One that does not serve, or else the newest on the most crowded device.

    Actors on GPUs leave first, but the last of them stays for as long as any on a CPU does.
    """
    on_gpus = [actor for actor in actors if actor.reservation.on_gpu]
    on_cpus = [actor for actor in actors if not actor.reservation.on_gpu]
    candidates = on_cpus if on_cpus and len(on_gpus) <= 1 else on_gpus
    counts = Counter(map(_location, actors))
    return max(candidates, key=lambda a: (a.state != "ready", counts[_location(a)], a.id))


def _location(actor: ManagedActor) -> Location | None:
    return actor.info.location if actor.info and actor.has_started else None
