"""Sorts a layer's assignments by actor and expert. It runs on the host, above every back end."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from moeray.kernels.interface import Groups, Indices
from moeray.kernels.jit import Array, kernel

# An expert costs the reading of its weights, which takes about as long as this many rows do.
READ_COST = 8
_LEAST_SPLIT = 2 * READ_COST  # with fewer rows, reading an expert twice costs more than it saves


class Grouping(NamedTuple):
    """One layer's assignments, divided among the actors."""

    groups: dict[int, Groups]  # for each actor that has work, in order of id
    rows: Indices  # [tokens, top_k] where each assignment lies in the actors' outputs, end to end
    counts: Indices  # [experts] assignments to each


def work_of(groups: Groups) -> int:
    """The cost of running `groups`, in rows."""
    return len(groups.tokens) + READ_COST * len(groups.sizes)


def group_assignments(
    topk_ids: Indices, holds: NDArray[np.bool_], paces: NDArray[np.float64]
) -> Grouping:
    """Divides `topk_ids` [tokens, top_k] among the actors, given `holds` [actors, experts].

    `paces` [actors] is each one's time for a unit of work. A chosen expert must have a holder.
    """
    bounds, sizes, tokens, rows, counts = _group(topk_ids, holds, paces)
    groups = {
        actor: Groups(sizes[first_group:end_group], tokens[first_row:end_row])
        for actor, (first_group, end_group, first_row, end_row) in enumerate(bounds.tolist())
        if end_row > first_row
    }
    return Grouping(groups, rows, counts)


@kernel
def _assign_rows(counts: Array, holds: Array, paces: Array) -> Array:
    """Counts the rows [actors, experts] for each. Work goes to the holder that would end first."""
    actors, experts = holds.shape
    rows = np.zeros((actors, experts), np.int32)
    work = np.zeros(actors, np.int64)
    priority = np.empty(experts, np.int64)  # those with the fewest holders first, then the largest
    for expert in range(experts):
        priority[expert] = (holds[:, expert].sum() << 32) - counts[expert]
    # An expert stays whole unless it is a large part of an actor's work.
    piece = max(_LEAST_SPLIT, counts.sum() // (6 * actors))
    for expert in np.argsort(priority):
        left = counts[expert]
        while left:
            size = piece if left >= 2 * piece else left
            best, best_cost, soonest = -1, 0, np.inf
            for actor in range(actors):
                cost = size + (0 if rows[actor, expert] else READ_COST)
                if holds[actor, expert] and (work[actor] + cost) * paces[actor] < soonest:
                    best, best_cost, soonest = actor, cost, (work[actor] + cost) * paces[actor]
            if best < 0:
                raise LookupError("A chosen expert has no holder.")
            rows[best, expert] += size
            work[best] += best_cost
            left -= size
    return rows


@kernel
def _group(topk_ids: Array, holds: Array, paces: Array) -> tuple[Array, Array, Array, Array, Array]:
    """Returns each actor's bounds in `sizes` and `tokens`, those two, `rows` and `counts`."""
    actors, experts = holds.shape
    counts = np.zeros(experts, np.int32)
    for expert in topk_ids.flat:
        counts[expert] += 1
    unplaced = _assign_rows(counts, holds, paces)

    bounds = np.empty((actors, 4), np.int32)
    sizes = np.empty((min(topk_ids.size, holds.size), 2), np.int32)
    next_row = np.empty((actors, experts), np.int32)
    group = row = 0
    for actor in range(actors):
        bounds[actor, 0], bounds[actor, 2] = group, row
        for expert in range(experts):
            if unplaced[actor, expert]:
                sizes[group, 0], sizes[group, 1] = expert, unplaced[actor, expert]
                next_row[actor, expert] = row
                group += 1
                row += unplaced[actor, expert]
        bounds[actor, 1], bounds[actor, 3] = group, row

    tokens = np.empty(topk_ids.size, np.int32)
    rows = np.empty_like(topk_ids)
    next_actor = np.zeros(experts, np.int32)
    for token in range(len(topk_ids)):
        for rank, expert in enumerate(topk_ids[token]):
            while not unplaced[next_actor[expert], expert]:
                next_actor[expert] += 1
            actor = next_actor[expert]
            rows[token, rank] = next_row[actor, expert]
            tokens[rows[token, rank]] = token
            next_row[actor, expert] += 1
            unplaced[actor, expert] -= 1
    return bounds, sizes, tokens, rows, counts
