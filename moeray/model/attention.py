"""Makes the queries, keys and values of ordinary attention."""

from itertools import accumulate

import torch
from torch import Tensor

from moeray.checkpoint.layout import AttentionTensors
from moeray.kernels.interface import AnyBackend, SpanNorm
from moeray.model.activations import Activations
from moeray.model.spec import AttentionSpec
from moeray.quant.formats import Weight

Matrix = object  # in the back end's own layout


class Attention:
    def __init__(
        self, tensors: AttentionTensors, spec: AttentionSpec, epsilon: float, backend: AnyBackend
    ) -> None:
        self._backend = backend
        self._qkv = pack_together(backend, tensors.q_proj, tensors.k_proj, tensors.v_proj)
        self._norm = None
        if tensors.q_norm is not None and tensors.k_norm is not None:
            queries, keys = (spec.heads, spec.kv_heads) if spec.qk_norm == "head" else (1, 1)
            weights = [tensors.q_norm] * queries + [tensors.k_norm] * keys
            self._norm = span_norm(backend, weights, epsilon)

    def project(self, buffers: Activations, qkv: Tensor) -> None:
        self._backend.linear(buffers.normed, self._qkv, qkv)
        if self._norm:
            self._backend.norm_spans(qkv, self._norm)

    def outputs(self, buffers: Activations, attended: Tensor) -> Tensor:
        return attended


def pack_together(backend: AnyBackend, *weights: Weight) -> Matrix:
    biases = [weight.bias for weight in weights if weight.bias is not None]
    matrices = [weight.expand() for weight in weights]
    matrix = torch.cat(matrices) if len(matrices) > 1 else matrices[0]
    return backend.pack(matrix, torch.cat(biases) if biases else None)


def span_norm(
    backend: AnyBackend, weights: list[Tensor], epsilon: float, start: int = 0
) -> SpanNorm:
    """A norm for each of `weights`, over consecutive columns from `start` on."""
    widths = [len(weight) for weight in weights]
    spans = torch.tensor(list(zip(accumulate(widths, initial=start), widths, strict=False)))
    weight = torch.cat([torch.ones(start), *weights])
    return SpanNorm(backend.device.copy(spans, torch.int32), backend.device.copy(weight), epsilon)
