"""Multi-head latent attention (MLA), in its absorbed form.

A head's score is q . (K c) for the latent c, which is (q K) . c. So each query absorbs its head's
K, and V is applied after the weighted sum of latents. Only c and the rotated key are cached.
Prefills use this form too, because a second one would round differently.
"""

import torch

from moeray.checkpoint.layout import MLATensors
from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.linear import pack_linear
from moeray.model.norm import span_norm
from moeray.model.paged_attention import DevicePageTable, PagedAttention


class MLAAttention:
    """A layer's latent self-attention, with its projections."""

    def __init__(self, tensors: MLATensors, attn: PagedAttention, backend: AnyBackend) -> None:
        spec, mla = attn.spec, attn.spec.latent
        assert mla
        kv_lora_rank, nope_dim, rope_dim = spec.v_head_dim, mla.qk_nope_head_dim, spec.rope.width
        self.attn = attn
        self._backend = backend
        self._q_lora_rank = mla.q_lora_rank
        self._query_width = spec.heads * (nope_dim + rope_dim)
        self._value_width = spec.heads * mla.v_head_dim

        if tensors.q_a_proj and tensors.q_a_layernorm is not None:
            self._q_a_proj = pack_linear(backend, tensors.q_a_proj)
            self._q_a_layernorm = span_norm(backend, [tensors.q_a_layernorm], mla.epsilon)
        self._q_b_proj = pack_linear(backend, tensors.q_b_proj)

        # The kernels rotate the first half of a head's first values against the second half.
        halves = torch.arange(rope_dim)
        if mla.interleaved:
            halves = halves.view(-1, 2).T.flatten()
        order = torch.cat([kv_lora_rank + halves, torch.arange(kv_lora_rank)])
        bias = None if tensors.kv_a_proj.bias is None else tensors.kv_a_proj.bias[order]
        self._kv_a_proj = backend.pack(tensors.kv_a_proj.expand()[order], bias)
        self._kv_a_layernorm = span_norm(backend, [tensors.kv_a_layernorm], mla.epsilon, rope_dim)

        kv_b_proj = tensors.kv_b_proj.expand().unflatten(0, (spec.heads, -1))
        absorb_k = kv_b_proj.new_zeros(spec.heads, spec.head_dim, nope_dim + rope_dim)
        absorb_k[:, torch.arange(rope_dim), nope_dim + halves] = 1
        absorb_k[:, rope_dim:, :nope_dim] = kv_b_proj[:, :nope_dim].mT
        self._absorb_k = backend.pack_by_head(absorb_k)
        self._expand_v = backend.pack_by_head(kv_b_proj[:, nope_dim:])
        self._o_proj = pack_linear(backend, tensors.o_proj)

    def forward(self, x: Activations, page_table: DevicePageTable) -> None:
        """From `x.normed` to `x.output`, both [rows, hidden]."""
        backend, spec = self._backend, self.attn.spec
        qkv = x.scratch("qkv", spec.qkv_width)  # each head's absorbed query, then the one key

        key = x.scratch("key", spec.head_dim)  # the rotated values, then the latent
        backend.linear(x.normed, self._kv_a_proj, key)
        backend.norm_spans(key, self._kv_a_layernorm)
        backend.copy_columns(key, qkv)

        query_input = x.normed
        if self._q_lora_rank:
            query_input = x.scratch("q_lora", self._q_lora_rank)
            backend.linear(x.normed, self._q_a_proj, query_input)
            backend.norm_spans(query_input, self._q_a_layernorm)
        queries = x.scratch("queries", self._query_width)
        backend.linear(query_input, self._q_b_proj, queries)
        backend.linear_by_head(queries, self._absorb_k, qkv)

        latents = self.attn.forward(qkv, page_table, x)  # [rows, heads * kv_lora_rank]
        values = x.scratch("values", self._value_width)
        backend.linear_by_head(latents, self._expand_v, values)
        backend.linear(values, self._o_proj, x.output)
