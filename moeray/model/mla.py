"""Makes the queries and the one key of latent attention, and expands what it returns.

A head's score is q . (K c) for the latent c, which is (q K) . c. So each query takes in its head's
K, and V is applied after the weighted sum of latents. Only c and the rotated key are cached.
"""

import torch
from torch import Tensor

from moeray.checkpoint.layout import MLATensors
from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.attention import pack_together, span_norm
from moeray.model.spec import AttentionSpec


class MLAAttention:
    def __init__(self, tensors: MLATensors, spec: AttentionSpec, backend: AnyBackend) -> None:
        latent = spec.latent
        assert latent
        rank, plain, rotated = spec.v_head_dim, latent.qk_nope_head_dim, spec.rope.width
        self._backend = backend
        self._head_dim = spec.head_dim
        self._query_width = spec.heads * (plain + rotated)
        self._output_width = spec.heads * latent.v_head_dim

        self._query = pack_together(backend, tensors.q_b_proj)
        self._query_down = None
        if tensors.q_a_proj and tensors.q_a_layernorm is not None:
            weight, norm = tensors.q_a_proj, tensors.q_a_layernorm
            normed = span_norm(backend, [norm], latent.epsilon)
            self._query_down = len(norm), pack_together(backend, weight), normed

        # The kernels rotate the first half of a head's first values against the second half.
        halves = torch.arange(rotated)
        if latent.interleaved:
            halves = halves.view(-1, 2).T.flatten()
        order, bias = torch.cat([rank + halves, torch.arange(rank)]), tensors.kv_a_proj.bias
        self._key = backend.pack(
            tensors.kv_a_proj.expand()[order], None if bias is None else bias[order]
        )
        self._key_norm = span_norm(backend, [tensors.kv_a_layernorm], latent.epsilon, rotated)

        expansions = tensors.kv_b_proj.expand().unflatten(0, (spec.heads, -1))
        absorbing = expansions.new_zeros(spec.heads, spec.head_dim, plain + rotated)
        absorbing[:, torch.arange(rotated), plain + halves] = 1
        absorbing[:, rotated:, :plain] = expansions[:, :plain].mT
        self._absorbing = backend.pack_by_head(absorbing)
        self._expanding = backend.pack_by_head(expansions[:, plain:])

    def project(self, buffers: Activations, qkv: Tensor) -> None:
        backend, x = self._backend, buffers.normed
        key, queries = buffers("key", self._head_dim), buffers("queries", self._query_width)
        backend.linear(x, self._key, key)
        backend.norm_spans(key, self._key_norm)
        backend.copy_columns(key, qkv)
        if self._query_down:
            rank, down, norm = self._query_down
            backend.linear(x, down, x := buffers("low rank", rank))
            backend.norm_spans(x, norm)
        backend.linear(x, self._query, queries)
        backend.linear_by_head(queries, self._absorbing, qkv)

    def outputs(self, buffers: Activations, attended: Tensor) -> Tensor:
        expanded = buffers("expanded", self._output_width)
        self._backend.linear_by_head(attended, self._expanding, expanded)
        return expanded
