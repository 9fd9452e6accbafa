"""Where a new actor goes, and whether it may join."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from moeray.errors import StartupError

ACTORS_PER_GPU = 8
ROUTER_GPU_FRACTION = 0.001  # what is left when a GPU has all its actors


@dataclass(frozen=True)
class Reservation:
    node: str
    gpu_rank: int | None = None  # how many actors come before it on its GPU; None on the CPU

    @property
    def num_gpus(self) -> float:
        """Its `num_gpus`: just over half of what those before it leave.

        Ray packs fractions onto as few GPUs as it can. Two of one rank do not fit on a GPU, so the
        actors spread evenly, and there is always a share left for scaling up.
        """
        return 0.0 if self.gpu_rank is None else round(0.5 ** (self.gpu_rank + 1) + 0.0002, 4)


def reserve_cpu(
    nodes: Collection[str], taken: Collection[Reservation], avoided: Callable[[str], float]
) -> Reservation:
    """On the node with the fewest CPU actors, among those that are least `avoided`."""
    counts = Counter(taken)
    return min(
        map(Reservation, nodes),
        key=lambda reservation: (avoided(reservation.node), counts[reservation]),
    )


def reserve_gpu(
    gpus: Mapping[str, int], taken: Collection[Reservation], avoided: Callable[[str], float]
) -> Reservation:
    """On a GPU with the fewest actors. `gpus` has each node's number of them."""
    counts = Counter(taken)
    reservations = (Reservation(node, rank) for rank in range(ACTORS_PER_GPU) for node in gpus)
    if not (
        free := [
            reservation
            for reservation in reservations
            if counts[reservation] < gpus[reservation.node]
        ]
    ):
        raise StartupError(no_gpu_left(sum(gpus.values())))
    return min(
        free,
        key=lambda reservation: (
            avoided(reservation.node),
            reservation.gpu_rank,
            counts[reservation],
        ),
    )


def is_crowded(locations: Collection[tuple[str, str]], devices: Mapping[str, int]) -> bool:
    """Whether an actor should move. `devices` has each node's number of that kind."""
    counts = Counter(locations)
    used = Counter(node for node, _ in counts)
    sizes = [size for (node, _), size in counts.items() if node in devices]
    sizes += [0 for node, count in devices.items() if used[node] < count]
    return bool(counts and sizes) and min(sizes) + 1 < max(counts.values())


def no_gpu_left(gpus: int) -> str:
    return f"No GPU is left for another actor: Ray has {gpus}, and each takes {ACTORS_PER_GPU}."
