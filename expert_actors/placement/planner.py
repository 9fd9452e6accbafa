"""Plans a placement that balances a load, and moves as little as that takes."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

from expert_actors.placement.cover import cover
from expert_actors.placement.measures import Loads, Placement, StoreCapacity, load_shares
from moeray.machine import usable_cores

# The price of loading a whole layer's experts, in units of imbalance. It grows with the number
# of holders: a slot is a larger part of a holder's load, so each move can gain more.
_LOAD_PRICE = 0.055
# As shares of the price of loading one expert:
_KEEP_PRICE = 0.1  # having it in memory, so that a copy that no longer helps is dropped
_HEAT = 0.3  # the loss that the search accepts at first
_LEAST_GAIN = 0.003
_TRIES = 80_000


def plan(
    loads: Loads, holders: Sequence[StoreCapacity], current: Placement, copies: int = 1
) -> Placement:
    """A placement with at least `copies` of each expert, on different nodes where it can be.

    Planning again from the result, with the same loads, changes nothing.
    """
    placement = cover(loads, holders, current, copies)
    # Among two or three holders every change is a large one, so a cool search can get stuck.
    heats = (_HEAT, 10 * _HEAT) if len(holders) < 4 else (_HEAT,)

    def settle(layer: int, shares: NDArray[np.float64]) -> None:
        loaded, held = current[:, layer], placement[:, layer]
        while (
            any(_improve(shares, holders, loaded, held, copies, heat) for heat in heats)
            or (loaded != held).any()
        ):
            loaded = held.copy()

    if len(holders) > copies:
        with ThreadPoolExecutor(usable_cores()) as threads:
            list(threads.map(settle, range(len(loads)), load_shares(loads)))
    return placement


def _improve(
    shares: NDArray[np.float64],
    holders: Sequence[StoreCapacity],
    loaded: NDArray[np.bool_],
    held: NDArray[np.bool_],
    copies: int,
    heat: float,
) -> bool:
    """Change `held` [holders, experts] if that gains more than it costs, given what is `loaded`."""
    from expert_actors.placement.search import Layer, anneal  # a pool of one store needs no Numba

    experts = len(shares)
    slots = np.array([min(holder.slots, experts) for holder in holders])
    speeds = np.array([holder.speed for holder in holders], np.float64)
    _, nodes = np.unique([holder.node for holder in holders], return_inverse=True)
    price = _LOAD_PRICE * len(holders) ** 0.75 / experts
    layer = Layer(
        loads=shares * speeds.sum(),
        speeds=speeds,
        nodes=nodes,
        prices=np.ascontiguousarray(price * (_KEEP_PRICE + ~loaded.T)),
        copies=copies,
        held=np.zeros((experts, len(holders))),
        times=np.zeros(len(holders)),
        rates=np.zeros(experts),
        on_node=np.zeros((experts, nodes.max() + 1), np.int64),
        counts=np.zeros((experts, 2), np.int64),
    )
    table = np.full((len(holders), slots.max()), -1)
    for row, own in zip(table, held, strict=True):
        row[: own.sum()] = np.flatnonzero(own)
    best = table.copy()
    gain = anneal(layer, table, slots, heat * price, _TRIES, best)
    found = np.array([np.isin(np.arange(experts), row) for row in best])
    only_drops = found.sum() < held.sum() and not (found & ~held).any()
    if worthwhile := bool(gain >= _LEAST_GAIN or only_drops):
        held[:] = found
    return worthwhile
