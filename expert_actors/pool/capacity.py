"""What a set of actors has room for."""

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from expert_actors.placement.measures import StoreCapacity, has_room
from expert_actors.table import ActorInfo, Location, PoolSettings
from moeray.checkpoint.served_model import ServedModel
from moeray.machine import GIB

_MEMORY_FRACTION = 0.8  # by default, what may be filled of a node's memory or of a GPU's
_CPU_BESIDE_GPU = 0.02  # a guess at its speed, until that has been measured


def gpu_budget(memory: int, gpu_memory_gib: float | None) -> int:
    """The most that weights and the KV cache take of a GPU that has `memory`."""
    if gpu_memory_gib:
        return int(min(gpu_memory_gib * GIB, memory))
    return int(_MEMORY_FRACTION * memory)


@dataclass
class Capacity:
    """Works out how many experts fit into the memory of any given set of actors."""

    model: ServedModel
    settings: PoolSettings
    routers: Mapping[str, str] = field(default_factory=dict)  # the device of each node's router
    withheld: Mapping[Location, int] = field(default_factory=dict)  # bytes of actors left out

    def stores(
        self, actors: Collection[ActorInfo], speeds: Mapping[int, float] | None = None
    ) -> dict[str, StoreCapacity]:
        """The capacity of each store by its name, with the memory and speed of all its actors."""
        capacities = {}
        for store in dict.fromkeys(actor.store for actor in actors):
            sharers = [actor for actor in actors if actor.store == store]
            first = sharers[0]
            neighbours = [actor for actor in actors if actor.location == first.location]
            slots = self._slots(sharers, neighbours)
            is_slow = self.settings.cpu_actors is not None and not first.gpu_memory
            guess = _CPU_BESIDE_GPU if is_slow else 1.0
            speed = sum((speeds or {}).get(actor.id, guess) for actor in sharers)
            capacities[store] = StoreCapacity(slots, speed, first.node_id)
        return capacities

    def copies(self, actors: Collection[ActorInfo], wanted: int) -> int:
        """How many stores, up to `wanted`, can have each expert. 0 if the model does not fit."""
        capacities, experts = list(self.stores(actors).values()), self.model.spec.experts.count
        return sum(has_room(capacities, experts, copies) for copies in range(1, wanted + 1))

    def shortfall(self, actors: Collection[ActorInfo], replicas: int) -> str | None:
        """Why `actors` cannot give every expert `replicas` actors, if they cannot."""
        if len(actors) < replicas:
            return f"Each expert needs {replicas} actors, and there would be {len(actors)}."
        copies = min(replicas, len({actor.store for actor in actors}))
        if self.copies(actors, copies) == copies:
            return None
        needed = copies * self.model.pool_bytes
        if self.settings.cpu_actors is None:
            remedy = "Add actors, or raise --actor-memory-gib."
        else:
            remedy = "Add GPUs or --cpu-actors, or raise --gpu-memory-gib."
        return (
            f"Too little memory: the experts need {needed / GIB:.3g} GiB, which is more than the "
            f"budget of {len(actors)} actors. {remedy}"
        )

    def survives_actor_loss(self, actors: Collection[ActorInfo]) -> bool:
        """Whether the others have room for every expert, whichever actor is lost.

        A store lives on while any of its actors does.
        """
        sharers = Counter(actor.store for actor in actors)
        alone = (actor for actor in actors if sharers[actor.store] == 1)
        return bool(actors) and all(
            self.copies([actor for actor in actors if actor is not lost], 1) for lost in alone
        )

    def survives_node_loss(self, actors: Collection[ActorInfo]) -> bool:
        """Whether the other nodes have room for every expert, whichever node is lost."""
        nodes = {actor.node_id for actor in actors}
        return bool(actors) and all(
            self.copies([actor for actor in actors if actor.node_id != lost], 1) for lost in nodes
        )

    def keeps_room(self, actors: Collection[ActorInfo], fewer: Collection[ActorInfo]) -> bool:
        """Whether `fewer` survive the loss of an actor, and that of a node if `actors` do."""
        if self.survives_node_loss(actors) and not self.survives_node_loss(fewer):
            return False
        return self.survives_actor_loss(fewer)

    def _slots(self, sharers: list[ActorInfo], neighbours: list[ActorInfo]) -> int:
        """The slots of the store of `sharers`, who are among the `neighbours` on its device."""
        first, limit = sharers[0], self.settings.actor_memory_gib
        if not first.gpu_memory:
            each = limit * GIB if limit else _MEMORY_FRACTION * first.node_memory / len(neighbours)
            return self.model.slots(len(sharers) * each)
        room = gpu_budget(first.gpu_memory, self.settings.gpu_memory_gib)
        if self.routers.get(first.node_id) == first.device:
            room -= self.settings.router_gpu_bytes
        room -= self.withheld.get(first.location, 0)
        # Slots are dealt out whole, so that a GPU holds as many with more actors as with fewer.
        slots = len(range(neighbours.index(first), self.model.slots(room), len(neighbours)))
        return min(slots, self.model.slots(limit * GIB)) if limit else slots
