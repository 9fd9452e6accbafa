"""Plans a placement that balances a load, and moves as little as that takes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from expert_actors.placement.cover import cover
from expert_actors.placement.measures import Loads, Placement, StoreCapacity, load_fractions
from moeray.machine import usable_cores

# The price of loading a whole layer's experts, in units of imbalance. It grows with the number
# of stores: a slot is a larger part of a store's load, so each move can gain more.
_LOAD_PRICE = 0.055
# As fractions of the price of loading one expert:
_KEEP_PRICE = 0.1  # having it in memory, so that a copy that no longer helps is dropped
_TEMPERATURE = 0.3  # the loss that the search accepts at first
_MIN_GAIN = 0.003
_TRIES = 80_000


def plan_placement(
    loads: Loads, stores: Sequence[StoreCapacity], current: Placement, copies: int = 1
) -> Placement:
    """A placement with at least `copies` of each expert, on different nodes where it can be.

    Planning again from the result, with the same loads, changes nothing.
    """
    placement = cover(loads, stores, current, copies)
    # Among two or three stores every change is a large one, so a cool search can get stuck.
    temperatures = [_TEMPERATURE]
    if len(stores) < 4:
        temperatures.append(10 * _TEMPERATURE)

    def optimize_layer(layer: int, fractions: NDArray[np.float64]) -> None:
        loaded, held = current[:, layer], placement[:, layer]
        while True:
            improved = any(
                _improve(fractions, stores, loaded, held, copies, temperature)
                for temperature in temperatures
            )
            if not improved and (loaded == held).all():
                return
            loaded = held.copy()

    if len(stores) > copies:
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(optimize_layer, range(len(loads)), load_fractions(loads)))
    return placement


def _improve(
    fractions: NDArray[np.float64],
    stores: Sequence[StoreCapacity],
    loaded: NDArray[np.bool_],
    held: NDArray[np.bool_],
    copies: int,
    temperature: float,
) -> bool:
    """Changes `held` [stores, experts] if that gains more than it costs, given what is `loaded`."""
    from expert_actors.placement.search import Layer, anneal  # a pool of one store needs no Numba

    experts = len(fractions)
    slots = np.array([min(store.slots, experts) for store in stores])
    speeds = np.array([store.speed for store in stores], np.float64)
    _, nodes = np.unique([store.node for store in stores], return_inverse=True)
    price = _LOAD_PRICE * len(stores) ** 0.75 / experts
    layer = Layer(
        loads=fractions * speeds.sum(),
        speeds=speeds,
        nodes=nodes,
        prices=np.ascontiguousarray(price * (_KEEP_PRICE + ~loaded.T)),
        copies=copies,
        held=np.zeros((experts, len(stores))),
        times=np.zeros(len(stores)),
        rates=np.zeros(experts),
        on_node=np.zeros((experts, nodes.max() + 1), np.int64),
        counts=np.zeros((experts, 2), np.int64),
    )
    table = np.full((len(stores), slots.max()), -1)
    for row, own in zip(table, held, strict=True):
        row[: own.sum()] = np.flatnonzero(own)
    best = table.copy()
    gain = anneal(layer, table, slots, temperature * price, _TRIES, best)
    found = np.array([np.isin(np.arange(experts), row) for row in best])
    only_drops = found.sum() < held.sum() and not (found & ~held).any()
    if worthwhile := bool(gain >= _MIN_GAIN or only_drops):
        held[:] = found
    return worthwhile
