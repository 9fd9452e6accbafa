"""RMS norms: of the residual stream, and of parts of a projection's output."""

from itertools import accumulate

import torch
from torch import Tensor

from moeray.kernels.interface import AnyBackend, SpanNorm
from moeray.model.activations import Activations
from moeray.model.spec import ModelSpec


class RMSNorm:
    """The norm before a block, fused with adding the previous block's output to the residual."""

    def __init__(self, weight: Tensor, spec: ModelSpec, backend: AnyBackend) -> None:
        self._weight = backend.device.copy(weight)
        self._scale = spec.residual_scale
        self._epsilon = spec.norm_epsilon
        self._backend = backend

    def forward(self, x: Activations) -> None:
        """`x.residual += x.output`, and `x.normed = norm(x.residual)`."""
        self._backend.add_rms_norm(
            x.residual, x.output, self._scale, self._weight, self._epsilon, x.normed
        )


def span_norm(
    backend: AnyBackend, weights: list[Tensor], epsilon: float, start: int = 0
) -> SpanNorm:
    """A norm for each of `weights`, over consecutive columns from `start` on."""
    widths = [len(weight) for weight in weights]
    spans = torch.tensor(list(zip(accumulate(widths, initial=start), widths, strict=False)))
    weight = torch.cat([torch.ones(start, dtype=torch.float32), *weights])
    return SpanNorm(backend.device.copy(spans, torch.int32), backend.device.copy(weight), epsilon)
