"""The buffers that a step computes in. They are allocated once, and every step reuses them."""

from functools import cache, lru_cache

import torch
from torch import Tensor

from moeray.kernels.devices import Device
from moeray.model.batch import ALIGNMENT
from moeray.model.spec import MoESpec


class Workspace:
    """The memory for the largest step. `for_rows` gives the views for a run of its rows."""

    def __init__(self, spec: MoESpec, device: Device, max_rows: int) -> None:
        max_rows += -max_rows % ALIGNMENT
        layers, top_k = len(spec.moe_layers), spec.experts.top_k
        self.spec = spec
        self.topk_ids = device.empty(layers, max_rows, top_k, dtype=torch.int32)
        self.shared_expert_ids = device.empty(max_rows, 1, dtype=torch.int32)
        self.buffer = cache(lambda name, width: device.empty(max_rows, width))
        self.for_rows = lru_cache(maxsize=128)(lambda rows: Activations(self, rows))


class Activations:
    """Views of a workspace for a run of rows. Each is float32 [rows, width] unless it holds ids."""

    def __init__(self, workspace: Workspace, span: range) -> None:
        spec, rows = workspace.spec, slice(span.start, span.stop)
        # Each name and width has memory of its own.
        self.scratch = cache(lambda name, width: workspace.buffer(name, width)[rows])
        self.residual: Tensor = self.scratch("residual", spec.hidden)
        self.normed: Tensor = self.scratch("normed", spec.hidden)  # a block's input
        self.output: Tensor = self.scratch("output", spec.hidden)  # the next norm adds it in
        self.topk_ids = workspace.topk_ids[:, rows].unbind()  # one for each MoE layer
        self.topk_weights: Tensor = self.scratch("topk_weights", spec.experts.top_k)
        self.shared_expert_ids = workspace.shared_expert_ids[rows]
