"""Prepares a checkpoint's projections for a back end's `linear`."""

import torch

from moeray.kernels.interface import AnyBackend
from moeray.quant.formats import Weight

Matrix = object  # in the back end's own layout


def pack_linear(backend: AnyBackend, *weights: Weight) -> Matrix:
    """One matrix whose outputs are those of `weights` side by side, expanded from any format."""
    biases = [weight.bias for weight in weights if weight.bias is not None]
    matrices = [weight.expand() for weight in weights]
    matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    return backend.pack(matrix, torch.cat(biases) if biases else None)
