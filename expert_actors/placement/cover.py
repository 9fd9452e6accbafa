"""Makes a placement valid with few loads: within every store's slots, with enough copies."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from expert_actors.placement.measures import (
    Loads,
    Placement,
    StoreCapacity,
    has_room,
    load_fractions,
)


def cover(
    loads: Loads, stores: Sequence[StoreCapacity], current: Placement, copies: int
) -> Placement:
    """`current`, changed only where it must be. New copies go to new nodes and idle stores."""
    if not has_room(stores, loads.shape[1], copies):
        raise ValueError("The stores have too few slots.")
    placement = current.copy()
    for index, fractions in enumerate(load_fractions(loads)):
        layer = _Layer(fractions, stores, placement[:, index], copies, placement.sum(axis=(1, 2)))
        layer.trim()
        layer.fill()
    return placement


class _Layer:
    """One layer's placement, which `trim` and `fill` make valid in place."""

    def __init__(
        self,
        fractions: NDArray[np.float64],
        stores: Sequence[StoreCapacity],
        held: NDArray[np.bool_],
        copies: int,
        totals: NDArray[np.int64],
    ) -> None:
        self._fractions = fractions
        self._held = held  # [stores, experts], changed in place
        self._copies = copies
        self._totals = totals  # over all layers, so that stores take turns at any remainder
        self._slots = np.array([min(store.slots, len(fractions)) for store in stores])
        self._speeds = np.array([store.speed for store in stores])
        nodes = np.array([store.node for store in stores])
        self._same_node = nodes[:, None] == nodes
        self._previous = -1

    def trim(self) -> None:
        """Evicts experts from the stores that have more than their slots."""
        for store in np.flatnonzero(self._held.sum(axis=1) > self._slots).tolist():
            for _ in range(self._held[store].sum() - self._slots[store]):
                self._evict(store)

    def fill(self) -> None:
        """Adds the copies that are lacking, those of the hottest experts first."""
        hottest_first = np.argsort(-self._fractions, kind="stable")
        while (lacking := self._held.sum(axis=0) < self._copies).any():
            for expert in hottest_first[lacking[hottest_first]]:
                self._add(expert)

    def _add(self, expert: int) -> None:
        held, counts = self._held, self._held.sum(axis=0)
        if counts[expert] >= self._copies:
            return
        full = held.sum(axis=1) >= self._slots
        has_space = ~full | held[:, counts > self._copies].any(axis=1)
        if not (candidates := has_space & ~held[:, expert]).any():
            self._make_space(expert, int(has_space.argmax()))
            return
        times = held @ (self._fractions / np.maximum(counts, self._copies)) / self._speeds
        times += self._fractions[expert] / self._copies / self._speeds
        # Consecutive experts make for huge pages, so stay with a store until it has its part.
        in_run = (np.arange(len(held)) == self._previous) & (times * self._speeds.sum() < 1 + 1e-9)
        crowded = self._same_node[:, held[:, expert]].any(axis=1)
        preferences = ~candidates, crowded, full, ~in_run, times.round(12), self._totals
        store = np.lexsort(preferences[::-1])[0]  # lexsort's last key is the most important
        if full[store]:
            self._evict(store)
        held[store, expert], self._previous = True, store

    def _make_space(self, expert: int, roomy: int) -> None:
        """Frees a slot for `expert`, when the only stores with space, as `roomy`, have it."""
        held = self._held
        if held[roomy].sum() >= self._slots[roomy]:
            self._evict(roomy)
        other = (~held[roomy]).argmax()
        if held[:, other].sum() >= self._copies:
            giver = (held[:, other] & ~held[:, expert]).argmax()
            held[giver, other], held[giver, expert] = False, True
        held[roomy, other] = True

    def _evict(self, store: int) -> None:
        """Drops the store's coldest spare copy, or if it has none its coldest expert."""
        needed = self._held.sum(axis=0) <= self._copies
        self._held[store, np.lexsort((self._fractions, needed, ~self._held[store]))[0]] = False
