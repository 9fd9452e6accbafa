"""Makes a placement valid with few loads: within every holder's slots, with enough copies."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from expert_actors.placement.measures import Loads, Placement, StoreCapacity, has_room, load_shares


def cover(
    loads: Loads, holders: Sequence[StoreCapacity], current: Placement, copies: int
) -> Placement:
    """`current`, changed only where it must be. New copies go to new nodes and idle holders."""
    if not has_room(holders, loads.shape[1], copies):
        raise ValueError("The holders have too few slots.")
    placement = current.copy()
    for index, shares in enumerate(load_shares(loads)):
        layer = _Layer(shares, holders, placement[:, index], copies, placement.sum(axis=(1, 2)))
        layer.trim()
        layer.fill()
    return placement


class _Layer:
    def __init__(
        self,
        shares: NDArray[np.float64],
        holders: Sequence[StoreCapacity],
        held: NDArray[np.bool_],
        copies: int,
        totals: NDArray[np.int64],
    ) -> None:
        self._shares = shares
        self._held = held  # [holders, experts], changed in place
        self._copies = copies
        self._totals = totals  # over all layers, so that holders take turns at any remainder
        self._slots = np.array([min(holder.slots, len(shares)) for holder in holders])
        self._speeds = np.array([holder.speed for holder in holders])
        nodes = np.array([holder.node for holder in holders])
        self._same_node = nodes[:, None] == nodes
        self._previous = -1

    def trim(self) -> None:
        for holder in np.flatnonzero(self._held.sum(axis=1) > self._slots).tolist():
            for _ in range(self._held[holder].sum() - self._slots[holder]):
                self._evict(holder)

    def fill(self) -> None:
        hottest_first = np.argsort(-self._shares, kind="stable")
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
        times = held @ (self._shares / np.maximum(counts, self._copies)) / self._speeds
        times += self._shares[expert] / self._copies / self._speeds
        # Runs of consecutive experts make for huge pages, so stay with a holder up to its share.
        in_run = (np.arange(len(held)) == self._previous) & (times * self._speeds.sum() < 1 + 1e-9)
        crowded = self._same_node[:, held[:, expert]].any(axis=1)
        holder = np.lexsort((self._totals, times.round(12), ~in_run, full, crowded, ~candidates))[0]
        if full[holder]:
            self._evict(holder)
        held[holder, expert], self._previous = True, holder

    def _make_space(self, expert: int, roomy: int) -> None:
        """Only holders of `expert` have space. One takes another, to free a slot elsewhere."""
        held = self._held
        if held[roomy].sum() >= self._slots[roomy]:
            self._evict(roomy)
        other = (~held[roomy]).argmax()
        if held[:, other].sum() >= self._copies:
            giver = (held[:, other] & ~held[:, expert]).argmax()
            held[giver, other], held[giver, expert] = False, True
        held[roomy, other] = True

    def _evict(self, holder: int) -> None:
        """Drop its coldest spare copy, or if it has none its coldest expert."""
        needed = self._held.sum(axis=0) <= self._copies
        self._held[holder, np.lexsort((self._shares, needed, ~self._held[holder]))[0]] = False
