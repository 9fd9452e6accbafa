"""Where a new actor goes, and whether it may join."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass

from moeray.errors import StartupError

ACTORS_PER_GPU = 8
ROUTER_GPU_SHARE = 0.001  # what is left when a GPU has all its actors


@dataclass(frozen=True)
class Place:
    node: str
    gpu_rank: int | None = None  # how many actors come before it on its GPU; None on the CPU

    @property
    def gpu_share(self) -> float:
        """Its `num_gpus`: just over half of what those before it leave.

        Ray packs fractions onto as few GPUs as it can. Two of one rank do not fit on a GPU, so the
        actors spread evenly, and there is always a share left for scaling up.
        """
        return 0.0 if self.gpu_rank is None else round(0.5 ** (self.gpu_rank + 1) + 0.0002, 4)


def cpu_place(
    nodes: Collection[str], taken: Collection[Place], shunned: Callable[[str], float]
) -> Place:
    """On the node with the fewest CPU actors, among those that are least `shunned`."""
    crowds = Counter(taken)
    return min(map(Place, nodes), key=lambda place: (shunned(place.node), crowds[place]))


def gpu_place(
    gpus: Mapping[str, int], taken: Collection[Place], shunned: Callable[[str], float]
) -> Place:
    """On a GPU with the fewest actors. `gpus` has each node's number of them."""
    crowds = Counter(taken)
    places = (Place(node, rank) for rank in range(ACTORS_PER_GPU) for node in gpus)
    if not (free := [place for place in places if crowds[place] < gpus[place.node]]):
        raise StartupError(no_gpu_left(sum(gpus.values())))
    return min(free, key=lambda place: (shunned(place.node), place.gpu_rank, crowds[place]))


def is_crowded(locations: Collection[tuple[str, str]], devices: Mapping[str, int]) -> bool:
    """Whether an actor should move. `devices` has each node's number of that kind."""
    crowds = Counter(locations)
    used = Counter(node for node, _ in crowds)
    sizes = [size for (node, _), size in crowds.items() if node in devices]
    sizes += [0 for node, count in devices.items() if used[node] < count]
    return bool(crowds and sizes) and min(sizes) + 1 < max(crowds.values())


def no_gpu_left(gpus: int) -> str:
    return f"No GPU is left for another actor: Ray has {gpus}, and each takes {ACTORS_PER_GPU}."


def require_same_bits(kernels: str, others: Collection[str], who: str = "actors") -> None:
    """Refuse one whose `kernels` round differently from those of the `others`."""
    if unlike := set(others) - {kernels}:
        advice = "--mixed-devices to do without the same bits"
        if len({_when_portable(name) for name in (kernels, *unlike)}) == 1:
            advice = f"--portable-kernels to get the same bits from all of them, or {advice}"
        raise StartupError(
            f"The {who}' devices round differently ({kernels} and {min(unlike)}). Use {advice}."
        )


def _when_portable(kernels: str) -> str:
    """The name that a back end would have under --portable-kernels."""
    return kernels.replace("avx512-bf16", "portable").replace("+vnni", "")
