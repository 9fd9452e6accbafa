"""Chooses the node and the GPU of a new actor."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from expert_actors.table import Location
from moeray.errors import StartupError

ACTORS_PER_GPU = 8
ROUTER_GPU_FRACTION = 0.001  # what is left when a GPU has all its actors


@dataclass(frozen=True)
class Reservation:
    """What Ray is asked for when an actor starts: a node, and perhaps a fraction of a GPU."""

    node: str
    gpu_rank: int | None = None  # how many actors come before it on its GPU; None on the CPU

    @property
    def on_gpu(self) -> bool:
        return self.gpu_rank is not None

    @property
    def num_gpus(self) -> float:
        """Just over half of what the actors before it leave of the GPU.

        Ray packs fractions onto as few GPUs as it can. Two of one rank do not fit on a GPU, so the
        actors spread evenly, and there is always a fraction left for scaling up.
        """
        if self.gpu_rank is None:
            return 0.0
        return round(0.5 ** (self.gpu_rank + 1) + 0.0002, 4)


def reserve_cpu(
    nodes: Collection[str], taken: Collection[Reservation], avoided: Callable[[str], float]
) -> Reservation:
    """Chooses the node with the fewest CPU actors, among those that are least `avoided`."""
    counts = Counter(taken)
    return min(map(Reservation, nodes), key=lambda each: (avoided(each.node), counts[each]))


def reserve_gpu(
    gpus: Mapping[str, int], taken: Collection[Reservation], avoided: Callable[[str], float]
) -> Reservation:
    """Chooses a GPU with the fewest actors. `gpus` has each node's number of them."""
    counts = Counter(taken)
    possible = (Reservation(node, rank) for rank in range(ACTORS_PER_GPU) for node in gpus)
    free = [each for each in possible if counts[each] < gpus[each.node]]
    if not free:
        raise StartupError(no_gpu_left(sum(gpus.values())))
    return min(free, key=lambda each: (avoided(each.node), each.gpu_rank, counts[each]))


def is_crowded(locations: Collection[Location], devices: Mapping[str, int]) -> bool:
    """Whether one device has two actors more than another, so that an actor should move.

    `locations` has an entry for each actor. `devices` has the number of devices on each node that
    an actor may move to.
    """
    counts = Counter(locations)
    used_devices = Counter(node for node, _ in counts)
    targets = [count for (node, _), count in counts.items() if node in devices]
    if any(used_devices[node] < count for node, count in devices.items()):
        targets.append(0)
    if not counts or not targets:
        return False
    return min(targets) + 1 < max(counts.values())


def no_gpu_left(gpus: int) -> str:
    return f"No GPU is left for another actor: Ray has {gpus}, and each takes {ACTORS_PER_GPU}."
