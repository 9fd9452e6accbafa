"""An expert's slot with each tensor as the checkpoint has it, one after another."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeray.model.spec import FP8_BLOCK, MXFP4_BLOCK, ExpertSpec, Format
from moeray.quant.formats import ExpertWeights, Weight, int8_width

ALIGNMENT = 64  # of every tensor that torch allocates, and of each part of a slot

_Part = tuple[tuple[int, ...], torch.dtype]


@dataclass(frozen=True)
class Projection:
    outputs: int
    inputs: int
    dtype: torch.dtype
    format: Format
    bias: bool

    @property
    def size(self) -> int:
        return sum(map(_bytes, self._parts().values()))

    def view(self, memory: Tensor) -> Weight:
        views, start = {}, 0
        for name, (shape, dtype) in self._parts().items():
            views[name] = (
                memory[start:][: math.prod(shape) * dtype.itemsize].view(dtype).view(shape)
            )
            start += _bytes((shape, dtype))
        return Weight(**views)

    def pack(self, weight: Weight, memory: Tensor) -> None:
        for name, view in vars(self.view(memory)).items():
            if view is not None:
                view.copy_(getattr(weight, name))

    def _parts(self) -> dict[str, _Part]:
        outputs, inputs = self.outputs, self.inputs
        parts: dict[str, _Part] = {"values": ((outputs, inputs), self.dtype)}
        if self.format == "fp8":
            parts["values"] = (outputs, inputs), torch.float8_e4m3fn
            parts["scales"] = (-(-outputs // FP8_BLOCK), -(-inputs // FP8_BLOCK)), torch.float32
        elif self.format == "mxfp4":
            parts["values"] = (outputs, inputs // 2), torch.uint8
            parts["scales"] = (outputs, inputs // MXFP4_BLOCK), torch.uint8
        elif self.format == "int8":
            parts["values"] = (outputs, int8_width(inputs)), torch.int8
            parts["scales"] = (outputs,), torch.float32
        if self.bias:
            parts["bias"] = (outputs,), torch.float32
        return parts


class PlainSlots:
    def __init__(self, experts: ExpertSpec, dtype: torch.dtype) -> None:
        self.experts = experts
        up = Projection(experts.width, experts.hidden, dtype, experts.format, experts.bias)
        down = replace(up, outputs=experts.hidden, inputs=experts.width)
        self._projections = [*[up] * experts.activation.gated, up, down]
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


def _bytes(part: _Part) -> int:
    size = math.prod(part[0]) * part[1].itemsize
    return size + -size % ALIGNMENT
