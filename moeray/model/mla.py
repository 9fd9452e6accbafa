"""Makes the queries and the one key of latent attention, and expands what it returns.

A head's score is q . (K c) for the latent c, which is (q K) . c. So each query takes in its head's
K, and V is applied after the weighted sum of latents. Only c and the rotated key are cached.
"""

import torch
from torch import Tensor

from moeray.checkpoint.layout import LatentTensors
from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.attention import pack_together, span_norm
from moeray.model.spec import AttentionSpec


class MLAAttention:
    def __init__(self, tensors: LatentTensors, spec: AttentionSpec, backend: AnyBackend) -> None:
        latent = spec.latent
        assert latent
        rank, plain, rotated = spec.v_head_dim, latent.plain_width, spec.rope.width
        self._backend = backend
        self._head_dim = spec.head_dim
        self._query_width = spec.heads * (plain + rotated)
        self._output_width = spec.heads * latent.v_head_dim

        self._query = pack_together(backend, tensors.query)
        self._query_down = None
        if tensors.query_down:
            weight, norm = tensors.query_down
            normed = span_norm(backend, [norm], latent.epsilon)
            self._query_down = len(norm), pack_together(backend, weight), normed

        # The kernels rotate the first half of a head's first values against the second half.
        halves = torch.arange(rotated)
        if latent.interleaved:
            halves = halves.view(-1, 2).T.flatten()
        order, bias = torch.cat([rank + halves, torch.arange(rank)]), tensors.key_down.bias
        self._key = backend.pack(
            tensors.key_down.expand()[order], None if bias is None else bias[order]
        )
        self._key_norm = span_norm(backend, [tensors.latent_norm], latent.epsilon, rotated)

        expansions = tensors.expansion.expand().unflatten(0, (spec.heads, -1))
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
