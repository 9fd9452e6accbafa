"""Chooses and scores tokens. Each row is treated alone, so its neighbours cannot change it."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from moeray.engine.sampling.constraint import Constraint
from moeray.engine.sampling.penalties import Penalties

Logits = NDArray[np.float32]  # [vocab_size], finite
Tokens = NDArray[np.intp]

_HUGE = float(np.finfo(np.float32).max)
_BLOCK = 1024
_NEARLY_ALL = np.nextafter(1.0, 0.0)


@dataclass(frozen=True)
class Score:
    """A token's logprob, and those of the likeliest tokens at its position."""

    logprob: float
    top: list[tuple[int, float]]  # token ids and their logprobs, best first


class Sampler:
    """One sequence's sampling parameters and random stream. It draws once for each token."""

    def __init__(
        self,
        temperature: float = 0.0,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        *,
        min_p: float = 0.0,
        stream: int = 0,
        penalties: Penalties | None = None,
        constraint: Constraint | None = None,
    ) -> None:
        """`stream` tells apart the answers to one prompt."""
        self._temperature = temperature
        self._top_k = top_k
        self._top_p = top_p
        self._min_p = min_p
        self._penalties = penalties
        self._constraint = constraint
        bits = np.random.PCG64(None if seed is None else seed % 2**64)
        self._random = np.random.Generator(bits.jumped(stream))

    def is_ready(self, timeout: float = 0.0) -> bool:
        """Whether `choose` can be called."""
        return self._constraint is None or self._constraint.is_ready(timeout)

    def choose(self, logits: Logits) -> int:
        if self._penalties:
            logits = self._penalties.apply(logits)
        if self._constraint:
            tokens = np.flatnonzero(self._constraint.allowed(len(logits)))
            token = int(tokens[self._draw(logits[tokens])])
            self._constraint.advance(token)
        else:
            token = self._draw(logits)
        if self._penalties:
            self._penalties.record(token)
        return token

    def score(self, logits: Logits, token: int, top: int) -> Score:
        """The logprob of `token` and of the `top` likeliest, before any penalty or mask."""
        shifted = logits - logits.max()
        log_total = np.log(np.exp(shifted).sum())
        likeliest = _likeliest(logits, top)
        top_logprobs = (shifted[likeliest] - log_total).tolist()
        alternatives = list(zip(likeliest.tolist(), top_logprobs, strict=True))
        return Score(float(shifted[token] - log_total), alternatives)

    def _draw(self, logits: Logits) -> int:
        """As in transformers, top-k comes first, then top-p, then min-p."""
        if self._temperature == 0:
            return int(logits.argmax())
        tokens: Tokens | None = None  # those that `weights` are for, unless that is all of them
        if 0 < self._top_k < len(logits):
            tokens = _likeliest(logits, self._top_k)
            weights = logits[tokens] - logits[tokens[0]]
        else:
            weights = logits - logits.max()
        with np.errstate(over="ignore"):  # a tiny temperature sends all but the best to -inf
            weights *= np.float32(min(1 / self._temperature, _HUGE))
        np.exp(weights, out=weights)
        if self._top_p < 1:
            kept = _nucleus(weights, self._top_p)
            tokens = kept if tokens is None else tokens[kept]
            weights = weights[kept]
        if self._min_p:
            weights[weights < self._min_p] = 0
        index = _index_at(weights, self._random.random())
        return int(index if tokens is None else tokens[index])


def _index_at(weights: Logits, fraction: float) -> int:
    """Where the running sum reaches `fraction` of the total. Going by blocks is quicker."""
    ends = np.add.reduceat(weights, range(0, len(weights), _BLOCK)).cumsum(dtype=np.float64)
    block = int(ends.searchsorted(fraction * ends[-1], side="right"))
    start = ends[block - 1] if block else 0
    fraction = min((fraction * ends[-1] - start) / (ends[block] - start), _NEARLY_ALL)
    ends = weights[block * _BLOCK :][:_BLOCK].cumsum(dtype=np.float64)
    return block * _BLOCK + int(ends.searchsorted(fraction * ends[-1], side="right"))


def _likeliest(logits: Logits, count: int) -> Tokens:
    """The best `count` tokens in order, with ties going to the lowest id."""
    count = min(count, len(logits))
    if count == 0:
        return np.zeros(0, np.intp)
    contenders = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return contenders[np.argsort(-logits[contenders], kind="stable")][:count]


def _nucleus(weights: Logits, top_p: float) -> Tokens:
    """The fewest likeliest tokens that make up `top_p` of the total, with ties to the lowest id."""
    total = float(weights.sum())
    # Most often a few heavy weights are enough. Those below the last floor never can be needed.
    for floor in 1e-3, (1 - top_p) * total / len(weights) / 2:
        contenders = np.flatnonzero(weights >= floor)
        values = weights[contenders]
        if values.sum(dtype=np.float64) >= top_p * total:
            break
    ranked = np.sort(values)[::-1]
    count = min(int(ranked.cumsum(dtype=np.float64).searchsorted(top_p * total)) + 1, len(ranked))
    kept = values > ranked[count - 1]
    kept[np.flatnonzero(values == ranked[count - 1])[: count - kept.sum()]] = True
    return contenders.compress(kept)
