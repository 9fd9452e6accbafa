"""Quantises weights as they load, on the host.

Both tuned back ends quantise here, so that an expert has the same bits on any actor.
"""

from collections.abc import Callable

from moeray.kernels.cpu.int8 import quantise_int8
from moeray.quant.formats import ExpertWeights, Format, Weight
from moeray.quant.int8 import INT8

# Compiled twins of `Format.quantise`, whose sums run in a fixed order.
_COMPILED: dict[Format, Callable[[Weight], Weight]] = {INT8: quantise_int8}


def quantise(weight: Weight, format: Format) -> Weight:
    """Returns `weight` in `format`. It must be plain, or in that format already."""
    if weight.format is format:
        return weight
    if weight.format.is_quantised:
        raise ValueError(f"A weight in {weight.format} cannot be converted to {format}.")
    return _COMPILED.get(format, format.quantise)(weight)


def quantise_expert(weights: ExpertWeights, format: Format) -> ExpertWeights:
    """Returns an expert in `format`. One that the checkpoint has in it is not copied."""
    gate = quantise(weights.gate, format) if weights.gate else None
    return ExpertWeights(gate, quantise(weights.up, format), quantise(weights.down, format))
