"""A mixture of experts that takes the place of a transformer's feed-forward network."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

import torch
from torch import Tensor, distributed, nn
from torch.nn import functional

from moeray.checkpoint import saved_layer
from moeray.checkpoint.tensors import Checkpoint
from moeray.kernels.routing import route
from moeray.model.spec import ActivationKind
from moeray.nn.balance import Routing
from moeray.nn.experts import Experts


class MoE(nn.Module):
    """A trainable MoE layer. It maps [..., hidden_size] to the same shape, by `top_k` experts.

    activation: "swiglu", or "relu" or "gelu" for two-layer experts with biases.
    gating: how the gate's logits become scores.
    normalise: make each token's weights sum to 1. By default it does unless `top_k` is 1, where
        that would leave the gate without a gradient.
    shared_experts: how many more experts every token goes to.
    loss_free: rank experts with a bias, which `update_bias` moves towards an even load.
    """

    choice_bias: Tensor | None

    def __init__(
        self,
        hidden_size: int,
        expert_size: int,
        num_experts: int,
        top_k: int,
        *,
        activation: ActivationKind = "swiglu",
        gating: Literal["softmax", "sigmoid"] = "softmax",
        normalise: bool | None = None,
        shared_experts: int = 0,
        loss_free: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.config = config = saved_layer.LayerConfig(
            hidden_size=hidden_size,
            expert_size=expert_size,
            num_experts=num_experts,
            top_k=top_k,
            activation=activation,
            gating=gating,
            normalise=top_k != 1 if normalise is None else normalise,
            shared_experts=shared_experts,
            loss_free=loss_free,
        )
        self.gate = nn.Linear(hidden_size, num_experts, bias=False, device=device, dtype=dtype)
        self.experts = Experts(config.experts, device=device, dtype=dtype)
        shared = saved_layer.shared_spec(config.experts, shared_experts * expert_size)
        self.shared = Experts(shared, device=device, dtype=dtype) if shared_experts else None
        bias = torch.zeros(num_experts, device=device, dtype=torch.float32) if loss_free else None
        self.register_buffer("choice_bias", bias)
        self._last: Routing | None = None
        # Not a buffer, which DistributedDataParallel would overwrite with the first process's.
        self._load_since_update: Tensor | int = 0

    def forward(self, x: Tensor, mask: Tensor | None = None) -> Tensor:
        """Runs the layer. `mask` [...] is 0 for padding, which the load and losses leave out."""
        if x.shape[-1:] != (hidden := self.config.hidden_size,):
            raise ValueError(f"The input must have the shape [..., {hidden}], not {[*x.shape]}.")
        if mask is not None and mask.shape != x.shape[:-1]:
            raise ValueError(
                f"The mask must have the shape {[*x.shape[:-1]]}, not {[*mask.shape]}."
            )
        rows, exact = x.reshape(-1, hidden), torch.promote_types(x.dtype, torch.float32)
        with torch.autocast(x.device.type, enabled=False):
            logits = functional.linear(rows.to(exact), self.gate.weight.to(exact))
            topk_ids, topk_weights = route(
                logits, self.config.gate, self.choice_bias, self.config.top_k
            )
        real = slice(None) if mask is None else mask.flatten().bool()
        lost_its_graph = self.training and not torch.is_grad_enabled()
        self._record(Routing(logits[real], topk_ids[real], lost_its_graph))
        out: Tensor = self.experts(rows, topk_ids, topk_weights)
        if self.shared:
            everyone = torch.zeros_like(topk_ids[:, :1]), torch.ones_like(topk_weights[:, :1])
            out = out + self.shared(rows, *everyone)
        return out.view(x.shape)

    @property
    def expert_load(self) -> Tensor:
        """How many tokens [num_experts] each expert had in the last forward pass."""
        return self._routing.load()

    @property
    def aux_loss(self) -> Tensor:
        """The last pass's Switch loss, which is 1 for an even load. Add about 0.01 times it."""
        return self._routing.aux_loss(self.config.gate)

    @property
    def z_loss(self) -> Tensor:
        """The last pass's mean squared logsumexp of the logits. Add about 0.001 times it."""
        return self._routing.z_loss()

    @torch.no_grad()
    def update_bias(self, rate: float = 1e-3, group: Any = None) -> None:
        """Favour experts that have had under the mean load since the last call, and the reverse.

        Call it after each optimiser step, in every process of `group` (by default, all).
        """
        if self.choice_bias is None:
            raise RuntimeError("Only a layer made with loss_free=True has a bias to update.")
        load = torch.zeros_like(self.choice_bias, dtype=torch.int64) + self._load_since_update
        if distributed.is_available() and distributed.is_initialized():
            distributed.all_reduce(load, group=group)
        self.choice_bias += rate * (load.sum() - len(load) * load).sign()
        self._load_since_update = 0

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Saves it for `MoE.load` and `moeray serve`. If cut short, the last save stays whole."""
        dtype = self.gate.weight.dtype
        if dtype == torch.float64:
            raise TypeError("A float64 layer cannot be saved. Call float() first.")
        tensors = {name: tensor.cpu().contiguous() for name, tensor in self.state_dict().items()}
        saved_layer.write(
            Path(folder), self.config, tensors, "bfloat16" if dtype == torch.bfloat16 else "float32"
        )

    @classmethod
    def load(cls, folder: str | os.PathLike[str]) -> Self:
        """Loads a saved layer onto the CPU, in the precision in which it was saved."""
        config, saved = saved_layer.read_config(Path(folder))
        layer = cls(**config.model_dump(), device="meta")
        checkpoint = Checkpoint.open(Path(folder), saved=saved)
        shapes = {name: tensor.shape for name, tensor in layer.state_dict().items()}
        tensors = {name: checkpoint.read(name, *shape).clone() for name, shape in shapes.items()}
        checkpoint.refuse_unread()
        layer.load_state_dict(tensors, assign=True)
        return layer

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.config)

    def __getstate__(self) -> dict[str, Any]:
        """Leaves out the last routing, because tensors inside a graph cannot be copied."""
        return {**super().__getstate__(), "_last": None}  # type: ignore[no-untyped-call]

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps the bias in float32, because its updates would be lost in bfloat16."""
        bias = self.choice_bias
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        if bias is not None and self.choice_bias is not None and self.choice_bias.itemsize < 4:
            self.choice_bias = bias.to(self.choice_bias.device)
        return self

    def _record(self, routing: Routing) -> None:
        if torch._C._current_graph_task_id() != -1:  # a checkpoint's recomputation, in backward
            return
        self._last = routing
        if self.training and self.config.loss_free:
            self._load_since_update = self._load_since_update + routing.load()

    @property
    def _routing(self) -> Routing:
        if self._last is None:
            raise RuntimeError("The layer has had no forward pass yet.")
        return self._last
