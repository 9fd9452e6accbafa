"""Every operation in plain torch: slow, obviously right, and the oracle for the tuned back ends."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from moeray.kernels.devices import Device, as_array, as_tensor
from moeray.kernels.interface import PAGE_TOKENS, AttentionMetadata, Groups, Indices, Rows, SpanNorm
from moeray.kernels.routing import route
from moeray.kernels.slots import PlainSlots
from moeray.model.spec import Activation, AttentionSpec, ExpertSpec, GateSpec
from moeray.quant.formats import PLAIN, ExpertWeights, Format, Weight

Matrix = Callable[[Tensor], Tensor]
Gate = tuple[GateSpec, Tensor, Tensor]  # with its weight and its bias
Bank = tuple[Activation, dict[int, ExpertWeights]]


@dataclass(frozen=True)
class KVCache:
    """One layer's paged keys and values."""

    attention: AttentionSpec
    keys: Tensor  # [pages, PAGE_TOKENS, kv_heads, head_dim]
    values: Tensor  # [pages, PAGE_TOKENS, kv_heads, stored_v_head_dim]


class ReferenceBackend:
    """The `Backend` in plain torch. torch picks the order of sums, so bits vary with the batch."""

    name = "reference"
    device = Device()
    warm_up_rows: tuple[int, ...] = ()

    def __init__(self, dtype: torch.dtype, format: Format = PLAIN) -> None:
        """`format` is what `pack` and `pack_gated` quantise to."""
        self.dtype = dtype
        self._format = format

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        offsets = None if bias is None else self.device.copy(bias)
        stored = Weight(self.device.copy(weight, self.dtype), bias=offsets)
        if self._format.is_quantised:
            stored = self._format.quantise(Weight(weight, bias=offsets))
        return lambda x: _activate(activation, _project(stored, x))

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        first, second = self.pack(gate), self.pack(up)
        return lambda x: _activate(Activation(), second(x), first(x))

    def pack_by_head(self, weight: Tensor) -> Matrix:
        stored = self.device.copy(weight, self.dtype).float()
        return lambda x: torch.einsum("rhi,hoi->rho", x.view(len(x), len(stored), -1), stored)

    def pack_gate(self, spec: GateSpec, weight: Weight) -> Gate:
        bias = torch.zeros(len(weight.values)) if weight.bias is None else weight.bias
        return spec, self.device.copy(weight.values), self.device.copy(bias)

    def new_kv_cache(self, attention: AttentionSpec, pages: int) -> KVCache:
        shape = (pages, PAGE_TOKENS, attention.kv_heads)
        return KVCache(
            attention,
            torch.empty(*shape, attention.head_dim, dtype=self.dtype),
            torch.empty(*shape, attention.stored_v_head_dim, dtype=self.dtype),
        )

    def release_pages(self, cache: KVCache, pages: range) -> None:
        pass

    def page_table(self, metadata: AttentionMetadata, key: Hashable) -> AttentionMetadata:
        return metadata

    def expert_bytes(self, experts: ExpertSpec) -> int:
        return PlainSlots(experts, self.dtype).size

    def pack_expert(self, experts: ExpertSpec, weights: ExpertWeights, slot: Tensor) -> None:
        PlainSlots(experts, self.dtype).pack(weights, slot)

    def new_bank(self, experts: ExpertSpec, slots: Mapping[int, Tensor]) -> Bank:
        view = PlainSlots(experts, self.dtype).view
        return experts.activation, {expert: view(slot) for expert, slot in slots.items()}

    def run_captured(self, key: Hashable, work: Callable[[], None]) -> None:
        work()

    def clear_captures(self) -> None:
        pass

    def embed(
        self, tokens: Indices, table: Tensor, scale: float, residual: Tensor, update: Tensor
    ) -> None:
        residual.copy_(table[as_tensor(tokens)]).mul_(scale)
        update.zero_()

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        out: Tensor,
    ) -> None:
        residual += scale * update
        out.copy_(functional.rms_norm(residual, weight.shape, weight, epsilon))

    def norm_spans(self, x: Tensor, norm: SpanNorm) -> None:
        for start, width in norm.spans.tolist():
            span = slice(start, start + width)
            x[:, span] = functional.rms_norm(x[:, span], [width], norm.weight[span], norm.epsilon)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        out.copy_(matrix(x))

    def linear_by_head(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        products = matrix(x).flatten(1)
        out[:, : products.shape[1]] = products

    def copy_columns(self, x: Tensor, out: Tensor) -> None:
        out[:, -x.shape[1] :] = x

    def rope_and_cache(
        self, qkv: Tensor, rotations: Tensor, table: AttentionMetadata, cache: KVCache
    ) -> None:
        queries, keys, values = _split_heads(qkv, cache.attention)
        for rows, positions, pages in _sequences(table):
            cos, sin = rotations[positions, :, None].unbind(1)
            for heads in queries[rows], keys[rows]:
                rotated = heads[..., : 2 * cos.shape[-1]]
                a, b = rotated.chunk(2, dim=-1)
                rotated.copy_(torch.cat([a * cos - b * sin, b * cos + a * sin], dim=-1))
            places = pages[positions // PAGE_TOKENS], positions % PAGE_TOKENS
            cache.keys[places] = keys[rows].to(self.dtype)
            cache.values[places] = values[rows].to(self.dtype)

    def attention(
        self,
        qkv: Tensor,
        table: AttentionMetadata,
        cache: KVCache,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        spec = cache.attention
        queries, _, _ = _split_heads(qkv, spec)
        for rows, positions, pages in _sequences(table):
            end = int(positions[-1]) + 1
            window = spec.window or end
            seen = torch.arange(max(0, int(positions[0]) + 1 - window), end)
            places = pages[seen // PAGE_TOKENS], seen % PAGE_TOKENS
            keys, values = (
                stored[places].float().repeat_interleave(spec.heads // spec.kv_heads, dim=1)
                for stored in (cache.keys, cache.values)
            )
            if spec.latent:
                values = keys[..., -spec.v_head_dim :]
            scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * spec.scale
            distance = positions[:, None] - seen
            scores.masked_fill_((distance < 0) | (distance >= window), -torch.inf)
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(positions), 1)], -1)
            probs = scores.softmax(-1)[..., : len(seen)] * spec.value_scale
            out[rows] = torch.einsum("hqk,khd->qhd", probs, values).flatten(1)

    def gate(self, x: Tensor, gate: Gate, topk_ids: Tensor, topk_weights: Tensor) -> None:
        spec, weight, bias = gate
        logits = functional.linear(x, weight, bias if spec.bias == "logits" else None)
        ids, weights = route(logits, spec, bias, topk_ids.shape[1])
        topk_ids.copy_(ids)
        topk_weights.copy_(weights)

    def to_host(self, x: Tensor) -> Rows:
        return as_array(x.to(self.dtype, copy=True))

    def run_experts(self, x: Rows, groups: Groups, bank: Bank, out: Rows) -> None:
        activation, experts = bank
        start = 0
        for expert, size in groups.sizes.tolist():
            weights, rows = experts[expert], as_tensor(x[groups.tokens[start : start + size]])
            gate = _project(weights.gate, rows) if weights.gate else None
            inner = _activate(activation, _project(weights.up, rows), gate)
            out[start : start + size] = self.to_host(_project(weights.down, inner.to(self.dtype)))
            start += size

    def combine(self, parts: Sequence[Rows], rows: Indices, weights: Tensor, out: Tensor) -> None:
        outputs = as_tensor(np.concatenate(parts)[rows]).float()
        out.copy_((outputs * weights[..., None]).sum(1))


def _project(weight: Weight, x: Tensor) -> Tensor:
    x = weight.format.prepare_inputs(x)
    return functional.linear(x.float(), weight.expand().float(), weight.bias)


def _activate(activation: Activation | None, up: Tensor, gate: Tensor | None = None) -> Tensor:
    if activation is None:
        return up
    if gate is None:
        return up.relu() if activation.kind == "relu" else functional.gelu(up)
    gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * (activation.slope * gate).sigmoid() * (up + activation.offset)


def _split_heads(qkv: Tensor, spec: AttentionSpec) -> tuple[Tensor, Tensor, Tensor]:
    """Views of the queries, keys and values, each [rows, its heads, its width]."""
    queries, keys, values = qkv.split(
        [
            spec.heads * spec.head_dim,
            spec.kv_heads * spec.head_dim,
            spec.kv_heads * spec.stored_v_head_dim,
        ],
        dim=1,
    )
    return (
        queries.unflatten(1, (spec.heads, -1)),
        keys.unflatten(1, (spec.kv_heads, -1)),
        values.unflatten(1, (spec.kv_heads, spec.stored_v_head_dim)),
    )


def _sequences(metadata: AttentionMetadata) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Each sequence's rows, their positions and its pages."""
    for (start, stop), pages in zip(pairwise(metadata.starts), metadata.pages, strict=True):
        positions = torch.from_numpy(metadata.positions[start:stop]).long()
        yield slice(start, stop), positions, torch.from_numpy(pages).long()
