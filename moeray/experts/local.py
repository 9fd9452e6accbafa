"""Experts in the model's own process."""

import numpy as np
from torch import Tensor

from moeray.experts.shard import Shard
from moeray.kernels.grouping import group_assignments

Work = tuple[int, Tensor, Tensor]  # the arguments of a dispatch


class LocalExperts:
    """Implements `Experts` with one shard that holds them all, on the model's own back end."""

    def __init__(self, shard: Shard, max_rows: int) -> None:
        experts = shard.spec.experts
        self._shard = shard
        self._holds = np.ones((1, experts.count), np.bool_)
        self._paces = np.ones(1)
        self._outputs = np.empty((max_rows * experts.top_k, experts.hidden), shard.row_type)

    def dispatch(self, layer: int, hidden: Tensor, topk_ids: Tensor) -> Work:
        """Nothing could run beside the experts, so their work waits for `combine`."""
        return layer, hidden, topk_ids

    def combine(self, handle: Work, topk_weights: Tensor, out: Tensor) -> None:
        layer, hidden, topk_ids = handle
        backend = self._shard.backend
        host_ids = backend.device.fetch(topk_ids, wait=False)
        rows = backend.to_host(hidden)
        grouping = group_assignments(host_ids, self._holds, self._paces)
        outputs = self._outputs[: host_ids.size]
        self._shard.run(layer, rows, grouping.groups[0], outputs)
        backend.combine([outputs], grouping.rows, topk_weights, out)

    def end_step(self) -> None:
        pass
