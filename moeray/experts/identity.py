"""Experts for a warm-up."""

import numpy as np
from torch import Tensor

from moeray.kernels.grouping import group_assignments
from moeray.kernels.interface import AnyBackend, Indices, Rows


class IdentityExperts:
    """Implements `Experts` with experts that return their input.

    It calls the kernels that a router needs around a hop. So a router can compile those while the
    pool is still loading, and without adding to the pool's load counts.
    """

    def __init__(self, backend: AnyBackend, count: int) -> None:
        self._backend = backend
        self._holds = np.ones((1, count), np.bool_)

    def dispatch(self, layer: int, hidden: Tensor, topk_ids: Tensor) -> tuple[Rows, Indices]:
        grouping = group_assignments(self._backend.device.fetch(topk_ids), self._holds, np.ones(1))
        return self._backend.to_host(hidden)[grouping.groups[0].tokens], grouping.rows

    def combine(self, handle: tuple[Rows, Indices], topk_weights: Tensor, out: Tensor) -> None:
        outputs, rows = handle
        self._backend.combine([outputs], rows, topk_weights, out)

    def end_step(self) -> None:
        pass
