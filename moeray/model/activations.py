"""The buffers that a step computes in. They are allocated once, and every step reuses them."""

from functools import cache, lru_cache

import numpy as np
import torch
from torch import Tensor

from moeray.kernels.devices import Device
from moeray.kernels.interface import Indices
from moeray.model.spec import MoESpec


class Workspace:
    def __init__(self, spec: MoESpec, device: Device, max_rows: int) -> None:
        self.spec = spec
        self.routing: Indices = np.empty(
            (len(spec.moe_layers), max_rows, spec.experts.top_k), np.int32
        )
        self.experts = device.empty(max_rows, spec.experts.top_k, dtype=torch.int32)
        self.shared_choice = device.empty(max_rows, 1, dtype=torch.int32)
        self.memory = cache(lambda name, width: device.empty(max_rows, width))
        self.for_rows = lru_cache(maxsize=128)(lambda rows: Activations(self, rows))


class Activations:
    """Views for a run of a step's rows."""

    def __init__(self, workspace: Workspace, span: range) -> None:
        spec, rows = workspace.spec, slice(span.start, span.stop)
        self._views = cache(lambda name, width: workspace.memory(name, width)[rows])
        self.residual = self("residual", spec.hidden)
        self.update = self("update", spec.hidden)  # what the next norm adds to the residual
        self.normed = self("normed", spec.hidden)
        self.experts = workspace.experts[rows]
        self.weights = self("weights", spec.experts.top_k)
        self.shared_choice = workspace.shared_choice[rows]  # the one expert of a shared gate
        self.routing = workspace.routing[:, rows]  # [MoE layers, rows, top_k] on the host

    def __call__(self, name: str, width: int) -> Tensor:
        """Float32 [rows, width]. Each name and width has memory of its own."""
        return self._views(name, width)
