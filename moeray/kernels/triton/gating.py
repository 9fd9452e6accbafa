"""The gate's GEMM and its choice of experts, in one launch."""

import triton
import triton.language as tl

from moeray.kernels.triton.interpreter import dot

GATE_ROWS, GATE_EXPERTS = 16, 32
_ROWS, _EXPERTS, _DEPTH = tl.constexpr(GATE_ROWS), tl.constexpr(GATE_EXPERTS), tl.constexpr(128)
_NEVER = tl.constexpr(float("-inf"))


@triton.jit
def _best(merits: tl.tensor, allowed: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Each row's highest allowed merit, and the lowest column that has it."""
    top = tl.max(tl.where(allowed, merits, _NEVER), 1, keep_dims=True)
    columns = tl.where(allowed & (merits == top), tl.arange(0, merits.shape[1]), merits.shape[1])
    return top, tl.min(columns, 1, keep_dims=True)


@triton.jit
def _in_best_groups(
    merits: tl.tensor, COUNT: tl.constexpr, GROUPS: tl.constexpr, TOP_GROUPS: tl.constexpr
) -> tl.tensor:
    ids = tl.arange(0, merits.shape[1])[None, :]
    groups = ids // (COUNT // GROUPS)
    totals = tl.zeros(merits.shape, tl.float32)  # for each expert, that of its group
    for group in range(GROUPS):
        first, leader = _best(merits, groups == group)
        second, _ = _best(merits, (groups == group) & (ids != leader))
        totals = tl.where(groups == group, first + second, totals)
    totals = tl.where(totals == totals, totals, _NEVER)
    chosen = tl.zeros(merits.shape, tl.int1)
    for _rank in range(TOP_GROUPS):
        _total, member = _best(totals, (ids < COUNT) & ~chosen)
        chosen |= groups == member // (COUNT // GROUPS)
    return chosen


@triton.jit(do_not_specialize=["rows"])
def gate(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    logits: tl.tensor,
    arrivals: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    rows: tl.tensor,
    hidden: tl.tensor,
    scale: tl.tensor,
    COUNT: tl.constexpr,
    COUNT_BLOCK: tl.constexpr,
    TOP_K: tl.constexpr,
    TOP_K_BLOCK: tl.constexpr,
    BIAS: tl.constexpr,
    SIGMOID: tl.constexpr,
    NORMALISE: tl.constexpr,
    GROUPS: tl.constexpr,
    TOP_GROUPS: tl.constexpr,
) -> None:
    """See `Backend.gate`. Programs split a block of rows by expert, and the last one chooses.

    `logits` [rows, COUNT] is scratch. `arrivals` has a zero for each block of rows, and keeps it.
    """
    numbers = tl.program_id(0).to(tl.int64) * _ROWS + tl.arange(0, _ROWS)[:, None]
    own = tl.program_id(1) * _EXPERTS + tl.arange(0, _EXPERTS)[None, :]
    present = numbers < rows
    sums = tl.zeros((_ROWS, _EXPERTS), tl.float32)
    for first in range(0, hidden, _DEPTH):
        along = first + tl.arange(0, _DEPTH)
        left = tl.load(x + numbers * hidden + along, present & (along < hidden), 0)
        inside = (along < hidden)[:, None] & (own < COUNT)
        right = tl.load(weight + own * hidden + along[:, None], inside, 0)
        sums = dot(left.to(tl.float32), right, sums, "tf32x3")  # float32's accuracy on tensor cores
    if BIAS == "logits":
        sums += tl.load(bias + own, own < COUNT, 0)
    tl.store(logits + numbers * COUNT + own, sums, present & (own < COUNT))

    tl.debug_barrier()  # every thread has stored before one of them reports it
    if tl.atomic_add(arrivals + tl.program_id(0), 1) + 1 < tl.num_programs(1):
        return
    tl.store(arrivals + tl.program_id(0), 0)

    ids = tl.arange(0, COUNT_BLOCK)[None, :]
    allowed = tl.broadcast_to(ids < COUNT, (_ROWS, COUNT_BLOCK))
    merits = tl.load(logits + numbers * COUNT + ids, present & allowed, _NEVER, volatile=True)
    if SIGMOID:
        scores = 1 / (1 + tl.exp(-merits))
    else:
        scores = tl.exp(merits - tl.max(merits, 1, keep_dims=True))
        scores /= tl.sum(scores, 1, keep_dims=True)
    if BIAS == "choice":
        merits = scores + tl.load(bias + ids, ids < COUNT, 0)
    merits = tl.where(merits == merits, merits, _NEVER)
    if GROUPS > 1:
        allowed = _in_best_groups(merits, COUNT, GROUPS, TOP_GROUPS)

    ranks = tl.arange(0, TOP_K_BLOCK)[None, :]
    chosen_ids = tl.zeros((_ROWS, TOP_K_BLOCK), tl.int32)
    chosen_weights = tl.zeros((_ROWS, TOP_K_BLOCK), tl.float32)
    for rank in range(TOP_K):
        _merit, best = _best(merits, allowed)
        allowed &= ids != best
        score = tl.sum(tl.where(ids == best, scores, 0), 1, keep_dims=True)
        chosen_ids = tl.where(ranks == rank, best, chosen_ids)
        chosen_weights = tl.where(ranks == rank, score, chosen_weights)
    if NORMALISE:
        chosen_weights /= tl.sum(chosen_weights, 1, keep_dims=True) + 1e-20
    tl.store(topk_ids + numbers * TOP_K + ranks, chosen_ids, present & (ranks < TOP_K))
    tl.store(
        topk_weights + numbers * TOP_K + ranks, chosen_weights * scale, present & (ranks < TOP_K)
    )
