"""What a placement is, and how good it is."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Placement = NDArray[np.bool_]  # [stores, layers, experts], so none can hold an expert twice
Loads = NDArray[np.float64]  # [layers, experts], tokens routed to each


@dataclass(frozen=True)
class StoreCapacity:
    """What the planner knows of a store, which belongs to one actor or is shared by several."""

    slots: int  # how many experts of each layer it has the memory for
    speed: float = 1.0
    node: str = ""


def has_room(stores: Sequence[StoreCapacity], experts: int, copies: int = 1) -> bool:
    return sum(min(store.slots, experts) for store in stores) >= experts * copies


def load_fractions(loads: Loads) -> Loads:
    """Each layer scaled to sum to 1. A layer without load counts as even."""
    known = np.where(loads.any(axis=1, keepdims=True), loads, 1.0)
    known /= known.max(axis=1, keepdims=True)
    fractions: Loads = known / known.sum(axis=1, keepdims=True)
    return fractions


def imbalance(loads: Loads, stores: Sequence[StoreCapacity], placement: Placement) -> float:
    """The busiest store's time over the ideal, averaged over the layers. 1 is perfect.

    An expert's load is taken to split among its copies in proportion to their speed.
    """
    speeds = np.array([store.speed for store in stores])
    rates = np.einsum("h,hle->le", speeds / speeds.sum(), placement)
    times = np.divide(load_fractions(loads), rates, out=np.zeros_like(rates), where=rates > 0)
    return float(np.einsum("le,hle->hl", times, placement).max(axis=0).mean())


def count_moves(before: Placement, after: Placement) -> int:
    """How many experts have to be loaded. Dropping one costs nothing."""
    return int((after & ~before).sum())
