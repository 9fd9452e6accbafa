"""Ordinary attention: multi-head, grouped-query or multi-query."""

from moeray.checkpoint.layout import AttentionTensors
from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.linear import pack_linear
from moeray.model.norm import span_norm
from moeray.model.paged_attention import DevicePageTable, PagedAttention


class Attention:
    """A layer's self-attention, with its projections."""

    def __init__(
        self, tensors: AttentionTensors, attn: PagedAttention, epsilon: float, backend: AnyBackend
    ) -> None:
        self.attn = attn
        self._backend = backend
        self._qkv_proj = pack_linear(backend, tensors.q_proj, tensors.k_proj, tensors.v_proj)
        self._o_proj = pack_linear(backend, tensors.o_proj)
        self._qk_norm = None
        if tensors.q_norm is not None and tensors.k_norm is not None:
            weights = [tensors.q_norm, tensors.k_norm]
            if attn.spec.qk_norm == "head":
                weights = [tensors.q_norm] * attn.spec.heads + [tensors.k_norm] * attn.spec.kv_heads
            self._qk_norm = span_norm(backend, weights, epsilon)

    def forward(self, x: Activations, page_table: DevicePageTable) -> None:
        """From `x.normed` to `x.output`, both [rows, hidden]."""
        qkv = x.scratch("qkv", self.attn.spec.qkv_width)
        self._backend.linear(x.normed, self._qkv_proj, qkv)
        if self._qk_norm:
            self._backend.norm_spans(qkv, self._qk_norm)
        attended = self.attn.forward(qkv, page_table, x)  # [rows, heads * v_head_dim]
        self._backend.linear(attended, self._o_proj, x.output)
