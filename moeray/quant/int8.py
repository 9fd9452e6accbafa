"""Rotated int8 weights and inputs (W8A8), which `--quantize` makes as a model loads.

Weights and inputs are both turned by one block Hadamard matrix, which leaves their product as it
was. The rotation spreads outliers, so that one scale serves a row.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from moeray.quant.formats import PLAIN, Format, Part, Weight

if TYPE_CHECKING:
    import torch
    from torch import Tensor

INT8_BLOCK = 128  # inputs that are rotated together
# Flipping signs first keeps a row with a large mean from turning into one large value.
INT8_SIGNS = tuple(
    1.0 - 2 * (0x243F6A8885A308D313198A2E03707344 >> n & 1) for n in range(INT8_BLOCK)
)
INT8_MAX = 127
INT8_MIN_SCALE = 1e-18  # or the squares in a norm could vanish
INT8_WEIGHT_NORM = 204  # of 16 weights that a CPU adds in 16 bits: see kernels/cpu/int8.py
INT8_ROUNDING_NORM = 2  # the most that rounding adds to the norm of 16 values
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits


class Int8(Format):
    """Values are rotated int8 [outputs, inputs padded to 128], with a float scale for each row."""

    name = "int8"
    int8_inputs = True

    def parts(self, outputs: int, inputs: int, dtype: torch.dtype) -> dict[str, Part]:
        import torch

        return {
            "values": Part((outputs, int8_width(inputs)), torch.int8),
            "scales": Part((outputs,), torch.float32),
        }

    def size(self, parameters: int, outputs: int, itemsize: int) -> int:
        return parameters + 4 * outputs

    def expand(self, weight: Weight) -> Tensor:
        """The matrix as floats, still rotated, to match `prepare_inputs`."""
        assert weight.scales is not None
        return weight.values * weight.scales[:, None]

    def prepare_inputs(self, x: Tensor) -> Tensor:
        qx, scales = _rotate_and_round(x.float())
        return qx * scales[:, None]

    def quantise(self, weight: Weight) -> Weight:
        max_norm = INT8_WEIGHT_NORM - INT8_ROUNDING_NORM
        qweight, scales = _rotate_and_round(weight.values.float(), max_norm)
        return Weight(qweight, scales / INT8_BLOCK, weight.bias, self)  # for both rotations' norms

    @property
    def in_checkpoint(self) -> Format:
        return PLAIN


INT8 = Int8()


def int8_width(inputs: int) -> int:
    """`inputs`, padded to whole blocks."""
    return inputs + -inputs % INT8_BLOCK


def _rotate_and_round(rows: Tensor, max_norm: float = math.inf) -> tuple[Tensor, Tensor]:
    """Returns the rotated `rows` in int8, and the scale of each."""
    import torch
    from torch.nn import functional

    rotation = torch.ones(1, 1)
    while len(rotation) < INT8_BLOCK:
        rotation = torch.kron(torch.tensor([[1.0, 1], [1, -1]]), rotation)
    blocks = functional.pad(rows, (0, -rows.shape[1] % INT8_BLOCK)).unflatten(1, (-1, INT8_BLOCK))
    rotated = (blocks * torch.tensor(INT8_SIGNS) @ rotation).flatten(1)
    norms = rotated.unflatten(1, (-1, 8, 2, 2)).norm(dim=(2, 4)).amax((1, 2))
    scales = (rotated.abs().amax(1) / INT8_MAX).maximum(norms / max_norm).clamp(min=INT8_MIN_SCALE)
    return (rotated * (1 / scales[:, None])).round().to(torch.int8), scales
