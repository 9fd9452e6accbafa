"""What follows attention in a layer: the gate, the hop to the experts, and any local network."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from moeray.kernels.interface import AnyBackend, Indices, Rows
from moeray.model.activations import Activations, Workspace
from moeray.model.spec import MoESpec
from moeray.model.weights import MLP, Block
from moeray.results import LayerOutput


class Experts(Protocol):
    """The seam in each layer. `dispatch.Dispatcher` describes it."""

    def send(self, layer: int, hidden: Rows, choices: Indices) -> Any: ...
    def receive(self, hop: Any) -> tuple[list[Rows], Indices]: ...
    def settle(self) -> None: ...


class MoEBlock:
    """It reads `normed` from a step's buffers, and writes `update`."""

    def __init__(
        self,
        spec: MoESpec,
        blocks: Sequence[Block],
        backend: AnyBackend,
        experts: Experts,
        max_rows: int,
    ) -> None:
        self.experts = experts
        self.workspace = Workspace(spec, backend.device, max_rows)
        self._blocks = blocks
        self._backend = backend
        self._pool_layers = {layer: index for index, layer in enumerate(spec.moe_layers)}

    def begin(self, layer: int, buffers: Activations) -> None:
        """Gate, or run the whole of a dense layer. Neither waits for the device."""
        block = self._blocks[layer]
        if block.gate is not None:
            self._backend.gate(buffers.normed, block.gate, buffers.experts, buffers.weights)
        elif block.local:
            self._feed_forward(block.local, buffers, buffers.update)

    def finish(
        self, layer: int, buffers: Activations, overlapped: bool = False, routed_only: bool = False
    ) -> Iterator[None]:
        """The hop, any shared expert while the actors work, a pause, and the sum of them all."""
        if (index := self._pool_layers.get(layer)) is None:
            return
        backend, block = self._backend, self._blocks[layer]
        choices = backend.device.fetch(buffers.experts, wait=False)
        hidden = backend.to_host(buffers.normed)
        if overlapped:  # a failover needs it after the next micro-batch's export
            hidden = hidden.copy()
        routing = buffers.routing[index]
        routing[...] = choices
        hop, shared = self.experts.send(index, hidden, routing), None
        if block.local and not routed_only:
            shared = buffers("shared", hidden.shape[1])
            self._feed_forward(block.local, buffers, shared)
            if block.shared_gate is not None:
                share = buffers("share", 1)
                backend.gate(buffers.normed, block.shared_gate, buffers.shared_choice, share)
                shared.mul_(share)
        yield
        backend.combine(*self.experts.receive(hop), buffers.weights, buffers.update)
        if shared is not None:
            buffers.update.add_(shared)

    def mix(self, layer: int, hidden: Rows, *routing: Rows) -> LayerOutput:
        """One layer alone, valid until the next call. Given experts and weights, only those run."""
        buffers = self.workspace.for_rows(range(len(hidden)))
        targets = buffers.normed, buffers.experts, buffers.weights
        for target, given in zip(targets, (hidden, *routing), strict=False):
            target.copy_(torch.from_numpy(given))
        if not routing:
            self.begin(layer, buffers)
        for _ in self.finish(layer, buffers, routed_only=bool(routing)):
            pass
        self.experts.settle()
        output, weights = (tensor.cpu().numpy() for tensor in (buffers.update, buffers.weights))
        return LayerOutput(output, buffers.routing[self._pool_layers[layer]], weights)

    def _feed_forward(self, network: MLP, buffers: Activations, out: Tensor) -> None:
        inner = buffers("inner", network.width)
        self._backend.linear(buffers.normed, network.gate_up, inner)
        self._backend.linear(inner, network.down, out)
