"""A checkpoint and the way that it is computed. It is plain data, and loads no torch."""

import math
from dataclasses import dataclass

from moeray.checkpoint.files import ModelFiles
from moeray.checkpoint.version import CheckpointVersion
from moeray.model.spec import ModelSpec, Precision, SavedLayerSpec


@dataclass(frozen=True)
class ServedModel:
    """A model as it is served: everything that the router and the actors must agree on."""

    files: ModelFiles
    spec: ModelSpec | SavedLayerSpec
    precision: Precision
    step_tokens: int = 1  # the most in a hop
    version: CheckpointVersion | None = None  # None until a plan has the weights at hand

    @property
    def expert_bytes(self) -> int:
        return self.spec.experts.size(self.precision.itemsize)

    @property
    def pool_bytes(self) -> int:
        return math.prod(self.spec.grid) * self.expert_bytes

    @property
    def router_bytes(self) -> int:
        spec, itemsize = self.spec, self.precision.itemsize
        embedding = spec.embedding_parameters if isinstance(spec, ModelSpec) else 0
        parameters = spec.router_parameters - embedding
        # Scales for each row are too small a part to count.
        matrices = self.precision.router_format.size(parameters, outputs=0, itemsize=itemsize)
        return matrices + embedding * itemsize

    def slots(self, memory: float) -> int:
        """How many experts of each layer fit in `memory` bytes."""
        return max(0, int(memory / (self.expert_bytes * len(self.spec.moe_layers))))
