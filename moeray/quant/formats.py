"""Matrices as checkpoints store them, and what their codes mean.

| Format | values                                   | scales                                       |
|--------|------------------------------------------|----------------------------------------------|
| plain  | floats [outputs, inputs]                 | none                                         |
| fp8    | e4m3 [outputs, inputs]                   | a float for each 128 x 128, or each 1 x 128  |
| mxfp4  | uint8 [outputs, inputs / 2], two e2m1 in | uint8 [outputs, inputs / 32], 2 ** (s - 127) |
|        | each, the first in the low bits          |                                              |
| int8   | rotated, [outputs, inputs padded to 128] | a float for each output                      |

No checkpoint has int8: it is made at load. Weights and inputs are both turned by one block Hadamard
matrix, which leaves their product as it was. It spreads outliers, so that one scale serves a row.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from moeray.model.spec import FP8_BLOCK, INT8_BLOCK, MXFP4_BLOCK, Format

_E2M1 = 0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0
# Flipping signs first keeps a row with a large mean from turning into one large value.
INT8_SIGNS = tuple(
    1.0 - 2 * (0x243F6A8885A308D313198A2E03707344 >> n & 1) for n in range(INT8_BLOCK)
)
INT8_MAX = 127
INT8_MIN_SCALE = 1e-18  # or the squares in a norm could vanish
ROUNDER = 1.5 * 2**23  # adding it to a float32 leaves the nearest integer in the low bits
INT8_WEIGHT_NORM = 204  # of 16 codes that a CPU adds in 16 bits: see kernels/cpu/int8.py


def int8_width(inputs: int) -> int:
    return inputs + -inputs % INT8_BLOCK


@dataclass(frozen=True)
class Carrier:
    """How a kernel gets a code into a 16-bit float, which then holds even its subnormals exactly.

    It shifts the code to the top of an int16, shifts it down by `gap` with its sign, and keeps the
    bits of `mask`. The result is `factor` times too small.
    """

    gap: int
    mask: int
    factor: float


@dataclass(frozen=True)
class Code:
    """A small float."""

    bits: int
    exponent_bits: int
    block: int  # inputs that share a scale

    def within(self, exponent_bits: int) -> Carrier:
        gap = exponent_bits - self.exponent_bits
        magnitude = (2 ** (self.bits - 1) - 1) << (16 - self.bits - gap)
        biases = 2 ** (exponent_bits - 1) - 2 ** (self.exponent_bits - 1)
        return Carrier(gap, -0x8000 | magnitude, 2.0**biases)


CODES: dict[Format, Code] = {"fp8": Code(8, 4, FP8_BLOCK), "mxfp4": Code(4, 2, MXFP4_BLOCK)}


@dataclass(frozen=True)
class Weight:
    """A projection's matrix and bias."""

    values: Tensor
    scales: Tensor | None = None
    bias: Tensor | None = None

    @property
    def format(self) -> Format:
        if self.scales is None:
            return "plain"
        if self.values.dtype == torch.int8:
            return "int8"
        return "mxfp4" if self.values.dtype == torch.uint8 else "fp8"

    def expand(self) -> Tensor:
        """The matrix [outputs, inputs] as floats. In int8 it stays rotated."""
        if (scales := self.scales) is None:
            return self.values
        if self.format == "int8":
            return self.values * scales[:, None]
        if self.format == "mxfp4":
            table = torch.tensor([*_E2M1, *(-value for value in _E2M1)], device=scales.device)
            codes = torch.stack([self.values & 15, self.values >> 4], dim=-1).flatten(1)
            return table[codes.int()] * (scales - 127.0).exp2().repeat_interleave(MXFP4_BLOCK, 1)
        outputs, inputs = self.values.shape
        if len(scales) != outputs:
            scales = scales.repeat_interleave(FP8_BLOCK, 0)[:outputs]
        return self.values.float().mul_(scales.float().repeat_interleave(FP8_BLOCK, 1)[:, :inputs])


@dataclass(frozen=True)
class ExpertWeights:
    """An expert, or a dense layer's network."""

    gate: Weight | None  # [width, hidden], if the activation is gated
    up: Weight  # [width, hidden]
    down: Weight  # [hidden, width]

    @property
    def projections(self) -> list[Weight]:
        """Those that it has, in that order."""
        return [weight for weight in (self.gate, self.up, self.down) if weight]
