"""The part that every kind of attention has: RoPE, the KV cache, and the softmax over it."""

import torch
from torch import Tensor

from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.spec import AttentionSpec, RopeSpec

DevicePageTable = object  # in the back end's own layout


class PagedAttention:
    """One layer's KV cache, and attention over it."""

    def __init__(
        self,
        spec: AttentionSpec,
        sinks: Tensor | None,
        cos_sin: Tensor,
        pages: int,
        backend: AnyBackend,
    ) -> None:
        self.spec = spec
        self.kv_cache = backend.new_kv_cache(spec, pages)
        self._sinks = None if sinks is None else backend.device.copy(sinks)
        self._cos_sin = cos_sin
        self._backend = backend

    def forward(self, qkv: Tensor, page_table: DevicePageTable, x: Activations) -> Tensor:
        """From [rows, qkv_width] to [rows, heads * v_head_dim]. It caches the keys and values."""
        attended: Tensor = x.scratch("attended", self.spec.output_width)
        self._backend.rope_and_cache(qkv, self._cos_sin, page_table, self.kv_cache)
        self._backend.attention(qkv, page_table, self.kv_cache, self._sinks, attended)
        return attended


def cos_sin_table(rope: RopeSpec, positions: int) -> Tensor:
    """[positions, 2, frequencies]. The angles are float32, as they were in training."""
    frequencies = torch.tensor(rope.frequencies, dtype=torch.float32)
    angles = torch.outer(torch.arange(positions).float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)
