"""The feed-forward network that runs beside attention."""

from torch import Tensor

from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.linear import pack_linear
from moeray.model.spec import Activation
from moeray.quant.formats import ExpertWeights


class MLP:
    """A dense layer's MLP, or a MoE block's shared expert."""

    def __init__(self, weights: ExpertWeights, activation: Activation, backend: AnyBackend) -> None:
        """`activation` is for weights that have no gate projection. Those with one use SwiGLU."""
        up = weights.up.expand()
        self._backend = backend
        self._width = len(up)
        if weights.gate:
            self._gate_up_proj = backend.pack_gated(weights.gate.expand(), up)
        else:
            self._gate_up_proj = backend.pack(up, weights.up.bias, activation)
        self._down_proj = pack_linear(backend, weights.down)

    def forward(self, x: Activations, out: Tensor) -> None:
        """From `x.normed` to `out`, both [rows, hidden]."""
        intermediate = x.scratch("intermediate", self._width)
        self._backend.linear(x.normed, self._gate_up_proj, intermediate)
        self._backend.linear(intermediate, self._down_proj, out)
