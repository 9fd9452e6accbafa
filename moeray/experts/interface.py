"""The seam between a MoE block and its routed experts, wherever those are."""

from typing import Any, Protocol, TypeVar

from torch import Tensor

Handle = TypeVar("Handle")


class Experts(Protocol[Handle]):
    """All routed experts of a model. Every tensor is on the model's device.

    Copies to the host, sorting by actor and failover are the implementation's business. One thread
    calls it. Several dispatches may be outstanding, and they are combined in the same order.
    """

    def dispatch(self, layer: int, hidden: Tensor, topk_ids: Tensor) -> Handle:
        """Start the experts `topk_ids` [rows, top_k] on `hidden` [rows, hidden].

        `layer` counts only MoE layers. Both tensors must stay as they are until `combine`.
        """

    def combine(self, handle: Handle, topk_weights: Tensor, out: Tensor) -> None:
        """Wait for those experts, and write each row's weighted sum of their outputs to `out`."""

    def end_step(self) -> None:
        """Do the bookkeeping that was put off during a step, whether that succeeded or not."""


AnyExperts = Experts[Any]
