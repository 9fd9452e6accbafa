"""The mixture-of-experts block: route, dispatch, combine."""

from typing import NamedTuple

from torch import Tensor

from moeray.checkpoint.layout import read_moe
from moeray.checkpoint.tensors import Checkpoint
from moeray.experts.interface import AnyExperts
from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.mlp import MLP
from moeray.model.spec import GateSpec, MoESpec

_ONE_SIGMOID = GateSpec("sigmoid", normalise=False)


class Dispatched(NamedTuple):
    """Rows that are with their experts."""

    handle: object
    shared_output: Tensor | None


class MoEBlock:
    """A layer's gate and any shared expert. Its routed experts are behind an `Experts`.

    `route`, `dispatch` and `combine` together go from `x.normed` to `x.output`.
    """

    def __init__(
        self, checkpoint: Checkpoint, spec: MoESpec, number: int, backend: AnyBackend
    ) -> None:
        """`number` is that of its layer in the model."""
        tensors = read_moe(checkpoint, spec, number)
        self.index = spec.moe_layers.index(number)  # among the MoE layers
        self._backend = backend
        self._gate = backend.pack_gate(spec.gate, tensors.gate)
        self._shared_expert = self._shared_expert_gate = None
        if tensors.shared_expert:
            self._shared_expert = MLP(tensors.shared_expert, spec.experts.activation, backend)
        if tensors.shared_expert_gate:
            self._shared_expert_gate = backend.pack_gate(_ONE_SIGMOID, tensors.shared_expert_gate)

    def route(self, x: Activations) -> None:
        """Choose each row's experts and their weights, both [rows, top_k]."""
        self._backend.gate(x.normed, self._gate, x.topk_ids[self.index], x.topk_weights)

    def dispatch(self, x: Activations, experts: AnyExperts, shared: bool = True) -> Dispatched:
        """Send the rows to their experts. While those work, run any shared expert here."""
        handle = experts.dispatch(self.index, x.normed, x.topk_ids[self.index])
        if not (shared and self._shared_expert):
            return Dispatched(handle, None)
        shared_output = x.scratch("shared_output", x.normed.shape[1])
        self._shared_expert.forward(x, shared_output)
        if self._shared_expert_gate is not None:
            weight = x.scratch("shared_weight", 1)
            self._backend.gate(x.normed, self._shared_expert_gate, x.shared_expert_ids, weight)
            shared_output.mul_(weight)
        return Dispatched(handle, shared_output)

    def combine(self, x: Activations, experts: AnyExperts, dispatched: Dispatched) -> None:
        """Wait for the experts, and add up their outputs."""
        experts.combine(dispatched.handle, x.topk_weights, x.output)
        if dispatched.shared_output is not None:
            x.output.add_(dispatched.shared_output)
