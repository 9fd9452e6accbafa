"""Improves one layer's placement by simulated annealing. The same input gives the same result."""

import math
from typing import NamedTuple

from moeray.kernels.jit import Array, helper, kernel

_NO_EXPERT = -1
_CROWDING_COST = 1.0  # for each copy that could be on another node: more than any balance is worth
# A copy that takes most of a store's time needs a replica, though that alone would not help the
# balance until its new store has shed other experts. This cost leads the search over that hill.
_BULKY, _BULK_COST = 0.95, 4.0


class Layer(NamedTuple):
    """A placement under search, with the sums that a change has to keep up."""

    loads: Array  # [experts], scaled so that a perfect balance gives every store a time of 1
    speeds: Array  # [stores]
    nodes: Array  # [stores] numbered from 0
    prices: Array  # [experts, stores] what it costs to have each copy
    copies: int  # the fewest of each expert
    held: Array  # [experts, stores] 0 or 1
    times: Array  # [stores]
    rates: Array  # [experts] the summed speed of its stores
    on_node: Array  # [experts, nodes] copies
    counts: Array  # [experts, 2] its copies, and the nodes that have one


@helper
def _toggle(layer: Layer, store: int, expert: int) -> float:
    """Add or remove one copy. Returns the change in everything that is paid but time."""
    held, counts, times = layer.held[expert], layer.counts[expert], layer.times
    sign = -1 if held[store] else 1
    before = layer.loads[expert] / layer.rates[expert] if counts[0] else 0.0
    counts[0] += sign
    layer.rates[expert] = layer.rates[expert] + sign * layer.speeds[store] if counts[0] else 0.0
    after = layer.loads[expert] / layer.rates[expert] if counts[0] else 0.0
    times[store] += after if sign > 0 else -before
    held[store] = 0
    if before and after:
        for other in range(len(times)):
            times[other] += held[other] * (after - before)
    held[store] = sign > 0

    spread = min(counts[1], layer.copies)
    layer.on_node[expert, layer.nodes[store]] += sign
    if layer.on_node[expert, layer.nodes[store]] == (sign > 0):
        counts[1] += sign
    crowding = spread - min(counts[1], layer.copies)
    bulk = max(after, _BULKY) - max(before, _BULKY)
    return float(sign * layer.prices[expert, store] + crowding * _CROWDING_COST + bulk * _BULK_COST)


@helper
def _replace(layer: Layer, store: int, old: int, new: int) -> float:
    cost = _toggle(layer, store, old) if old != _NO_EXPERT else 0.0
    return cost + (_toggle(layer, store, new) if new != _NO_EXPERT else 0.0)


@helper
def _may(layer: Layer, store: int, old: int, new: int, taken_elsewhere: int) -> bool:
    """Whether a store can replace `old` by `new`, without a twin and leaving enough copies."""
    if new != _NO_EXPERT and layer.held[new, store]:
        return False
    return old in (_NO_EXPERT, taken_elsewhere) or bool(layer.counts[old, 0] > layer.copies)


@helper
def _measure(times: Array) -> tuple[int, float]:
    """The busiest store, and the 32-norm of the times: a maximum that runners-up also move."""
    busiest, total = 0, 0.0
    for store in range(len(times)):
        power = times[store]
        if power > times[busiest]:
            busiest = store
        for _ in range(5):
            power *= power
        total += power
    for _ in range(5):
        total = math.sqrt(total)
    return busiest, total


@helper
def _draw(state: int, bound: int) -> tuple[int, int]:
    """The next state of a linear congruential generator, and a number below `bound`."""
    state = state * 6364136223846793005 + 1442695040888963407
    return state, ((state >> 33) & 0x7FFFFFFF) * bound >> 31


@kernel
def anneal(
    layer: Layer, table: Array, slots: Array, temperature: float, tries: int, best: Array
) -> float:
    """Search from `table` [stores, most slots] of expert ids, for a `layer` that starts empty.

    Writes the best table into `best`, and returns by how much it lowers imbalance plus prices.
    """
    stores, experts = len(table), len(layer.loads)
    for store in range(stores):
        for slot in range(slots[store]):
            if table[store, slot] != _NO_EXPERT:
                _toggle(layer, store, table[store, slot])
    busiest, norm = _measure(layer.times)
    start = lowest = layer.times[busiest]
    paid, state = 0.0, experts

    for attempt in range(tries):
        state, one = _draw(state, 2 * stores)
        one = one if one < stores else busiest
        state, two = _draw(state, stores)
        if not (slots[one] and slots[two]):
            continue
        state, first = _draw(state, slots[one])
        state, second = _draw(state, slots[two])
        # `one` gives up `old` for `new`, and `two` gives up `theirs` for `back`. Mostly they swap.
        old = back = table[one, first]
        new = theirs = table[two, second]
        state, kind = _draw(state, 12)
        if kind < 4 or one == two:  # refill one slot, or empty it
            state, new = _draw(state, experts + experts // 4 + 1)
            new, theirs, back = new if new < experts else _NO_EXPERT, _NO_EXPERT, _NO_EXPERT
        elif kind == 4:  # take over an expert, to make room for a replica of one's own
            state, third = _draw(state, slots[one])
            back = table[one, third]
        elif kind == 5:  # both drop a replica
            new = back = _NO_EXPERT
        if old in (new, theirs) and old != _NO_EXPERT:
            continue
        if not (_may(layer, one, old, new, back) and _may(layer, two, theirs, back, new)):
            continue

        cost = _replace(layer, one, old, new) + _replace(layer, two, theirs, back)
        new_busiest, new_norm = _measure(layer.times)
        state, chance = _draw(state, 1 << 30)
        allowance = temperature * (1 - attempt / tries) ** 2 * -math.log((chance + 1) / (1 << 30))
        if new_norm - norm + cost > allowance:
            _replace(layer, one, new, old)
            _replace(layer, two, back, theirs)
            continue

        table[one, first] = new
        if theirs != back:
            table[two, second] = back
        busiest, norm, paid = new_busiest, new_norm, paid + cost
        if layer.times[busiest] + paid < lowest:
            lowest = layer.times[busiest] + paid
            for store in range(stores):
                for slot in range(slots[store]):
                    best[store, slot] = table[store, slot]
    return float(start - lowest)
