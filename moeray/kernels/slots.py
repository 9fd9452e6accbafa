"""The simplest layout of an expert's slot: each of its format's tensors, one after another."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeray.model.spec import ExpertSpec
from moeray.quant.formats import ExpertWeights, Format, Part, Weight

ALIGNMENT = 64  # of every tensor that torch allocates, and of each part of a slot


@dataclass(frozen=True)
class Projection:
    """The layout of one projection's values, scales and bias in a run of bytes."""

    outputs: int
    inputs: int
    dtype: torch.dtype
    format: Format
    bias: bool

    @property
    def size(self) -> int:
        return sum(map(_aligned_bytes, self._parts().values()))

    def view(self, memory: Tensor) -> Weight:
        views, start = {}, 0
        for name, part in self._parts().items():
            views[name] = memory[start : start + _bytes(part)].view(part.dtype).view(part.shape)
            start += _aligned_bytes(part)
        return Weight(**views, format=self.format)

    def pack(self, weight: Weight, memory: Tensor) -> None:
        target = self.view(memory)
        for name in self._parts():
            getattr(target, name).copy_(getattr(weight, name))

    def _parts(self) -> dict[str, Part]:
        parts = self.format.parts(self.outputs, self.inputs, self.dtype)
        if self.bias:
            parts["bias"] = Part((self.outputs,), torch.float32)
        return parts


class PlainSlots:
    """The layout of a slot that holds any gate projection, then the up and the down one."""

    def __init__(self, experts: ExpertSpec, dtype: torch.dtype) -> None:
        self.experts = experts
        up = Projection(experts.width, experts.hidden, dtype, experts.format, experts.bias)
        down = replace(up, outputs=experts.hidden, inputs=experts.width)
        self._projections = [up, up, down] if experts.activation.gated else [up, down]
        self._sizes = [projection.size for projection in self._projections]
        self.size = sum(self._sizes)

    def view(self, slot: Tensor) -> ExpertWeights:
        *gate, up, down = map(Projection.view, self._projections, slot.split(self._sizes))
        return ExpertWeights(gate[0] if gate else None, up, down)

    def pack(self, weights: ExpertWeights, slot: Tensor) -> None:
        for projection, weight, memory in zip(
            self._projections, weights.projections, slot.split(self._sizes), strict=True
        ):
            projection.pack(weight, memory)


def _bytes(part: Part) -> int:
    return math.prod(part.shape) * part.dtype.itemsize


def _aligned_bytes(part: Part) -> int:
    size = _bytes(part)
    return size + -size % ALIGNMENT
