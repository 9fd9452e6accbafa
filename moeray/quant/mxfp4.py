"""MXFP4, in which the experts of gpt-oss are published."""

from __future__ import annotations

from typing import TYPE_CHECKING

from moeray.quant.formats import Format, Part, TensorSource, Weight
from moeray.quant.small_floats import Code

if TYPE_CHECKING:
    import torch
    from torch import Tensor

MXFP4_BLOCK = 32  # inputs that share a scale
_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0


class Mxfp4(Format):
    """Values are uint8 [outputs, inputs / 2], with two e2m1 in each and the first in the low bits.

    Scales are uint8 [outputs, inputs / 32], where s stands for 2 ** (s - 127).
    """

    name = "mxfp4"
    inputs_multiple = MXFP4_BLOCK
    code = Code(bits=4, exponent_bits=2, block=MXFP4_BLOCK, scales="e8m0")

    def parts(self, outputs: int, inputs: int, dtype: torch.dtype) -> dict[str, Part]:
        import torch

        return {
            "values": Part((outputs, inputs // 2), torch.uint8),
            "scales": Part((outputs, inputs // MXFP4_BLOCK), torch.uint8),
        }

    def size(self, parameters: int, outputs: int, itemsize: int) -> int:
        return parameters // 2 + parameters // MXFP4_BLOCK

    def expand(self, weight: Weight) -> Tensor:
        import torch

        values, scales = weight.values, weight.scales
        assert scales is not None
        table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=scales.device)
        codes = torch.stack([values & 15, values >> 4], dim=-1).flatten(1)
        return table[codes.int()] * (scales.float() - 127).exp2().repeat_interleave(MXFP4_BLOCK, 1)

    def is_stacked(self, source: TensorSource, name: str) -> bool:
        """Whether `name` is in this format. Checkpoints stack it for all of a layer's experts."""
        return f"{name}_blocks" in source

    def read_stacked(
        self, source: TensorSource, name: str, shape: tuple[int, int, int], expert: int, rows: slice
    ) -> Weight:
        """Reads `rows` of one expert's matrix, from a stack of [experts, outputs, inputs]."""
        import torch

        experts, outputs, inputs = shape
        blocks, types = (experts, outputs, inputs // MXFP4_BLOCK), (torch.uint8,)
        values = source.read(
            f"{name}_blocks", *blocks, MXFP4_BLOCK // 2, types=types, expert=expert
        )
        scales = source.read(f"{name}_scales", *blocks, types=types, expert=expert)
        return Weight(values[rows].flatten(1), scales[rows], format=self)


MXFP4 = Mxfp4()
