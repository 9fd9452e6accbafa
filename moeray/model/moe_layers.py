"""MoE blocks on their own, with no attention around them."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch

from moeray.checkpoint.tensors import Checkpoint
from moeray.experts.interface import AnyExperts
from moeray.kernels.interface import AnyBackend, Rows, warm_up_sizes
from moeray.model.activations import Workspace
from moeray.model.moe import MoEBlock
from moeray.model.spec import MoESpec
from moeray.results import LayerOutput


@dataclass(frozen=True)
class MoELayers:
    """Blocks that run one at a time on a caller's hidden states: a saved layer, or a decoder's."""

    blocks: list[MoEBlock]
    workspace: Workspace

    @classmethod
    def load(
        cls, checkpoint: Checkpoint, spec: MoESpec, max_rows: int, backend: AnyBackend
    ) -> Self:
        blocks = [MoEBlock(checkpoint, spec, number, backend) for number in spec.moe_layers]
        return cls(blocks, Workspace(spec, backend.device, max_rows))

    def forward(self, experts: AnyExperts, layer: int, hidden: Rows, *routing: Rows) -> LayerOutput:
        """Run the block of that layer of the model. The result is valid until the next call.

        With `routing`, which is expert ids and their weights, only those experts run.
        """
        block = self.blocks[self.workspace.spec.moe_layers.index(layer)]
        x = self.workspace.for_rows(range(len(hidden)))
        topk_ids = x.topk_ids[block.index]
        x.normed.copy_(torch.from_numpy(hidden))
        if routing:
            for target, given in zip((topk_ids, x.topk_weights), routing, strict=True):
                target.copy_(torch.from_numpy(given))
        else:
            block.route(x)
        try:
            block.combine(x, experts, block.dispatch(x, experts, shared=not routing))
        finally:
            experts.end_step()
        return LayerOutput(*(each.cpu().numpy() for each in (x.output, topk_ids, x.topk_weights)))

    def warm_up(self, experts: AnyExperts, backend: AnyBackend, max_rows: int) -> None:
        """Compile their kernels and take their memory, before a request has to wait for that."""
        spec = self.workspace.spec
        for rows in warm_up_sizes(backend, max_rows):
            self.forward(experts, spec.moe_layers[0], np.zeros((rows, spec.hidden), np.float32))
