"""Floats of 8 bits or fewer, which the kernels decode with shifts and masks."""

from dataclasses import dataclass
from typing import Literal

ScaleKind = Literal["tile", "e8m0"]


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
    """A small float with a sign, and how blocks of them are scaled."""

    bits: int
    exponent_bits: int
    block: int  # inputs that share a scale
    # "tile" is a float32 that `block` outputs share too. "e8m0" is a byte s for each output, and
    # stands for 2 ** (s - 127).
    scales: ScaleKind

    def carrier(self, exponent_bits: int) -> Carrier:
        """The way into a 16-bit float that has `exponent_bits`: 5 in float16, 8 in bfloat16."""
        gap = exponent_bits - self.exponent_bits
        magnitude = (2 ** (self.bits - 1) - 1) << (16 - self.bits - gap)
        biases = 2 ** (exponent_bits - 1) - 2 ** (self.exponent_bits - 1)
        return Carrier(gap, -0x8000 | magnitude, 2.0**biases)
