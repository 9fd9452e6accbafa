"""A transformers model whose experts run on a moeray server, and take no memory here."""

import os
import re
from typing import Any

import torch
from torch import Tensor, nn

from moeray.client import DEFAULT_ADDRESS, Client
from moeray.errors import InvalidRequest

_CALL_BYTES = 16 << 20


class RemoteExperts(nn.Module):
    """A stand-in for one layer's `experts` in a transformers model, which calls a server."""

    def __init__(self, client: Client, layer: int) -> None:
        super().__init__()
        self.client, self.layer = client, layer

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        """Maps [rows, hidden] and the routing [rows, top_k] to the weighted sum [rows, hidden]."""
        call: Any = _Call.apply
        out: Tensor = call(self, hidden_states, top_k_index, top_k_weights)
        return out

    def extra_repr(self) -> str:
        return f"layer={self.layer}"


class _Call(torch.autograd.Function):
    """The call to the server, as an autograd function so that a backward pass fails clearly."""

    @staticmethod
    def forward(
        ctx: Any, module: RemoteExperts, x: Tensor, topk_ids: Tensor, topk_weights: Tensor
    ) -> Tensor:
        out = torch.empty_like(x)
        rows_per_call = max(_CALL_BYTES // (4 * x.shape[1]), 1)
        for start in range(0, len(x), rows_per_call):
            rows = slice(start, start + rows_per_call)
            given = x[rows].float(), topk_ids[rows], topk_weights[rows].float()
            answer = module.client.run_experts(module.layer, *(t.cpu().numpy() for t in given))
            out[rows] = torch.from_numpy(answer)
        return out

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("Gradients cannot pass through experts that are on a server.")


def load_with_remote_experts(
    model: str | os.PathLike[str], server: str | Client = DEFAULT_ADDRESS, **options: Any
) -> Any:
    """`AutoModelForCausalLM.from_pretrained(model, **options)`, but for the routed experts.

    `server` must serve the same checkpoint.
    """
    from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

    client = Client(server) if isinstance(server, str) else server
    finding = {key: options[key] for key in {"revision", "token", "cache_dir"} & options.keys()}
    config = AutoConfig.from_pretrained(model, **finding)
    if getattr(config, "quantization_config", None):
        raise InvalidRequest(f"{model} is quantised, and its other weights cannot be loaded here.")
    original: Any = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]

    def build(self: Any, *arguments: Any, **keywords: Any) -> None:
        """transformers builds it on the meta device, and then reads only the tensors it has."""
        original.__init__(self, *arguments, **keywords)
        _replace_experts(self, client)
        ignored = self._keys_to_ignore_on_load_unexpected or ()
        self._keys_to_ignore_on_load_unexpected = {*ignored, r"\.experts\."}

    # transformers finds out what a model can do from the name and the module of its class.
    namespace = {"__init__": build, "__module__": original.__module__}
    hollow: Any = type(original.__name__, (original,), namespace)
    loaded = hollow.from_pretrained(model, **options)
    loaded.__class__ = original
    return loaded


def _replace_experts(model: Any, client: Client) -> None:
    names = (
        re.search(r"^.*layers\.(\d+)\..*\.experts$", name) for name, _ in model.named_modules()
    )
    if not (layers := {match[0]: int(match[1]) for match in names if match}):
        raise InvalidRequest(f"{model.name_or_path} has no experts.")
    for name, layer in layers.items():
        model.set_submodule(name, RemoteExperts(client, layer))
