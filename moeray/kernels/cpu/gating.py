"""From a gate's logits to each token's experts and their weights."""

import math

import numpy as np

from moeray.kernels.cpu.calls import threaded
from moeray.kernels.jit import Array, helper, split_range

_ONE = np.float32(1)


@helper
def _rank(merits: Array, best: Array, values: Array) -> None:
    """Fills `best` with the top experts, and `values` with their merits. Ties keep the lower id."""
    for expert in range(len(merits)):
        rank = min(expert, len(best))
        while rank > 0 and merits[expert] > values[rank - 1]:
            if rank < len(best):
                best[rank], values[rank] = best[rank - 1], values[rank - 1]
            rank -= 1
        if rank < len(best):
            best[rank], values[rank] = expert, merits[expert]


@helper
def _rule_out_groups(merits: Array, totals: Array, top_groups: int) -> None:
    """Sets the merits outside the best groups to -inf. `totals` [groups] is scratch."""
    size = len(merits) // len(totals)
    for group in range(len(totals)):
        first = second = np.float32(-np.inf)
        for merit in merits[group * size : (group + 1) * size]:
            first, second = max(first, merit), max(second, min(first, merit))
        totals[group] = first + second
    for group, total in enumerate(totals):
        ahead = 0
        for other, theirs in enumerate(totals):
            ahead += theirs > total or (theirs == total and other < group)
        if ahead >= top_groups:
            for expert in range(group * size, (group + 1) * size):
                merits[expert] = -np.inf


@helper
def _score(logit: float, top: float, sigmoid: bool) -> np.float32:
    """An expert's score. A softmax's is not yet divided by the sum."""
    return np.float32(_ONE / (_ONE + math.exp(-logit)) if sigmoid else math.exp(logit - top))


@threaded
def select_experts(
    part: int,
    parts: int,
    logits: Array,
    choice_bias: Array,
    sigmoid: bool,
    normalise: bool,
    scale: float,
    top_groups: int,
    topk_ids: Array,
    topk_weights: Array,
    merits: Array,
    totals: Array,
) -> None:
    """See `Backend.gate`. An expert's merit is what it is ranked by.

    Scratch: `merits` [threads, experts], `totals` [threads, groups].
    """
    first, end = split_range(len(logits), part, parts)
    own = merits[part]
    for row in range(first, end):
        top, total = logits[row, 0], _ONE
        for logit in logits[row]:
            top = max(top, logit)
        if not sigmoid and (len(choice_bias) or not normalise):
            total = np.float32(0)
            for logit in logits[row]:
                total += _score(logit, top, False)
        for expert, logit in enumerate(logits[row]):
            if len(choice_bias):
                own[expert] = _score(logit, top, sigmoid) / total + choice_bias[expert]
            else:
                own[expert] = logit
        if totals.shape[1] > 1:
            _rule_out_groups(own, totals[part], top_groups)
        values = topk_weights[row]
        _rank(own, topk_ids[row], values)

        chosen = np.float32(0)
        for rank, expert in enumerate(topk_ids[row]):
            values[rank] = _score(logits[row, expert], top, sigmoid)
            chosen += values[rank]
        denominator = chosen + np.float32(1e-20) if normalise else total
        for rank in range(len(values)):
            values[rank] = values[rank] / denominator * scale
