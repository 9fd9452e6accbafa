"""Presents the Triton kernels as a `Backend`: it owns their scratch memory and launches them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
from numpy.typing import NDArray
from torch import Tensor

from moeray.kernels.cpu.rounding import platform_suffix
from moeray.kernels.devices import Device, Gpu, as_tensor
from moeray.kernels.interface import NO_WINDOW, AttentionMetadata, Groups, Indices, Rows, SpanNorm
from moeray.kernels.quantise import quantise
from moeray.kernels.replays import Replays, Work
from moeray.kernels.slots import PlainSlots
from moeray.kernels.triton import gating
from moeray.kernels.triton.attention import flatten, paged_attention, rotate_and_store
from moeray.kernels.triton.disk_cache import use_checked_cache
from moeray.kernels.triton.grouped_gemm import grouped_gemm
from moeray.kernels.triton.interpreter import INTERPRETED, launch
from moeray.kernels.triton.matrices import Bank, Gate, KVCache, Matrix, pack_matrix
from moeray.kernels.triton.rows import (
    COMBINE_COLUMNS,
    add_rms_norm,
    group_by_expert,
    norm_spans,
    quantise_rows,
    weighted_sum,
)
from moeray.kernels.triton.tiles import HEIGHTS, cdiv, gemm_tile, height_for, next_power_of_2
from moeray.model.spec import Activation, AttentionSpec, ExpertSpec, GateSpec
from moeray.quant.formats import PLAIN, ExpertWeights, Format, Weight
from moeray.quant.int8 import INT8_BLOCK, INT8_SIGNS, int8_width


@dataclass(frozen=True)
class Target:
    """The GPU, or the interpreter, that kernels are launched on."""

    name: str
    device: Device
    shared_bytes: int  # the most that one program may have
    launch: Callable[..., None] = launch

    @classmethod
    def present(cls) -> "Target":
        if INTERPRETED:
            return cls("interpreter", Device(), 227 << 10)
        use_checked_cache()
        major, minor = torch.cuda.get_device_capability()
        properties = triton.runtime.driver.active.utils.get_device_properties(0)
        return cls(f"sm_{major}{minor}", Gpu(), properties["max_shared_mem"])


class TritonBackend:
    """The tuned `Backend` for GPUs. Only `to_host` and `run_experts` wait for the device."""

    def __init__(
        self,
        dtype: torch.dtype,
        target: Target,
        graphs: Replays | None = None,
        format: Format = PLAIN,
    ) -> None:
        """`format` is what `pack` and `pack_gated` quantise to."""
        # The host's CPU quantises the weights, makes the rotary tables and samples.
        self.name = f"triton/{target.name}{platform_suffix()}"
        self.dtype = dtype
        self.device = target.device
        self.warm_up_rows: tuple[int, ...] = () if INTERPRETED else HEIGHTS
        self._shared_bytes = target.shared_bytes
        self._launch = target.launch
        self._graphs = graphs
        self._format = format
        self._signs = self.device.copy(torch.tensor(INT8_SIGNS))
        self._buffers: dict[Hashable, Tensor] = {}

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        return self._pack([Weight(weight, bias=bias)], activation)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self._pack([Weight(gate), Weight(up)], Activation())

    def pack_by_head(self, weight: Tensor) -> Matrix:
        heads, outputs, inputs = weight.shape
        return Matrix(self.device.copy(weight, self.dtype), outputs, inputs, heads=heads)

    def pack_gate(self, spec: GateSpec, weight: Weight) -> Gate:
        return Gate.pack(spec, weight, self.device)

    def new_kv_cache(self, attention: AttentionSpec, pages: int) -> KVCache:
        return KVCache(attention, pages, self.device, self.dtype)

    def release_pages(self, cache: KVCache, pages: range) -> None:
        pass

    def page_table(self, metadata: AttentionMetadata, key: Hashable) -> Tensor:
        return self._upload(("pages", key), flatten(metadata))

    def expert_bytes(self, experts: ExpertSpec) -> int:
        return PlainSlots(experts, self.dtype).size

    def pack_expert(self, experts: ExpertSpec, weights: ExpertWeights, slot: Tensor) -> None:
        with self.device.loading():
            PlainSlots(experts, self.dtype).pack(weights, slot)

    def new_bank(self, experts: ExpertSpec, slots: Mapping[int, Tensor]) -> Bank:
        return Bank.gather(PlainSlots(experts, self.dtype), slots, self.device)

    def run_captured(self, key: Hashable, work: Work) -> None:
        if self._graphs:
            self._graphs.run(key, work)
        else:
            work()

    def clear_captures(self) -> None:
        if self._graphs:
            self._graphs.clear()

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
        (rows, width), numbers = residual.shape, (float(scale), float(epsilon))
        tensors = residual, update, weight, out
        self._launch(add_rms_norm, (rows,), *tensors, *numbers, width, BLOCK=next_power_of_2(width))

    def norm_spans(self, x: Tensor, norm: SpanNorm) -> None:
        arguments = x, norm.spans, norm.weight, float(norm.epsilon), x.shape[1]
        self._launch(norm_spans, (len(x), len(norm.spans)), *arguments, num_warps=1)

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        # Tall tiles are bound by arithmetic, and cannot spare the time to round their rows.
        is_tall = len(x) > HEIGHTS[0] and not matrix.format.int8_inputs
        self._gemm(self._rounded(x) if is_tall else x, matrix, out)

    linear_by_head = linear

    def copy_columns(self, x: Tensor, out: Tensor) -> None:
        out[:, -x.shape[1] :] = x

    def rope_and_cache(self, qkv: Tensor, rotations: Tensor, table: Tensor, cache: KVCache) -> None:
        grid, tensors = (len(qkv), cache.spec.kv_heads), (qkv, rotations, table)
        self._launch(rotate_and_store, grid, *tensors, cache.keys, cache.values, **cache.rope_tile)

    def attention(
        self, qkv: Tensor, table: Tensor, cache: KVCache, sinks: Tensor | None, out: Tensor
    ) -> None:
        spec, tile = cache.spec, cache.attention_tile
        grid = len(qkv), spec.kv_heads, cdiv(tile["GROUP"], tile["STACK"])
        tensors = qkv, table, cache.keys, cache.values, sinks, out
        numbers = spec.window or NO_WINDOW, float(spec.scale), float(spec.value_scale)
        self._launch(paged_attention, grid, *tensors, *numbers, **tile)

    def gate(self, x: Tensor, gate: Gate, topk_ids: Tensor, topk_weights: Tensor) -> None:
        (rows, hidden), count, top_k = x.shape, len(gate.weight), topk_ids.shape[1]
        grid = cdiv(rows, gating.GATE_ROWS), cdiv(count, gating.GATE_EXPERTS)
        logits = self._scratch("logits", torch.float32, rows, count)
        arrivals = self._scratch("arrivals", torch.int32, grid[0])
        tensors = x, gate.weight, gate.bias, logits, arrivals, topk_ids, topk_weights
        constants = {"TOP_K": top_k, "TOP_K_BLOCK": next_power_of_2(top_k), **gate.constants}
        self._launch(gating.gate, grid, *tensors, rows, hidden, gate.scale, **constants)

    def to_host(self, x: Tensor) -> Rows:
        return self.device.fetch(self._rounded(x))

    def run_experts(self, x: Rows, groups: Groups, bank: Bank, out: Rows) -> None:
        sizes, tokens = self._upload("sizes", groups.sizes), self._upload("tokens", groups.tokens)
        outputs = self._experts(self._upload("rows", x), sizes, tokens, bank)
        as_tensor(out).copy_(outputs, non_blocking=True)
        self.device.wait()

    def combine(self, parts: Sequence[Rows], rows: Indices, weights: Tensor, out: Tensor) -> None:
        outputs, start = self._scratch("outputs", self.dtype, rows.size, out.shape[1]), 0
        for part in parts:
            outputs[start : start + len(part)].copy_(as_tensor(part), non_blocking=True)
            start += len(part)
        self._combine(outputs, self._upload("places", rows), weights, out)

    def fused_moe(
        self, x: Tensor, topk_ids: Tensor, weights: Tensor, bank: Bank, out: Tensor
    ) -> None:
        """Group, run and combine where `bank` has every expert, without waiting for the device."""
        sizes = self._scratch("sizes", torch.int32, len(bank.slots), 2)
        tokens = self._scratch("tokens", torch.int32, topk_ids.numel())
        places = self._scratch("places", torch.int32, *topk_ids.shape)
        arguments = topk_ids, sizes, tokens, places, len(tokens)
        self._launch(group_by_expert, (len(sizes),), *arguments, TOP_K=topk_ids.shape[1])
        self._combine(self._experts(self._rounded(x), sizes, tokens, bank), places, weights, out)

    def _pack(self, weights: list[Weight], activation: Activation | None) -> Matrix:
        stored = [quantise(weight, self._format) for weight in weights]
        return pack_matrix(stored, activation, self.device, self.dtype)

    def _quantised(self, x: Tensor) -> tuple[Tensor, Tensor]:
        rows, width = x.shape
        qx = self._scratch("qx", torch.int8, rows, int8_width(width))
        x_scales = self._scratch("x_scales", torch.float32, rows)
        blocks = next_power_of_2(cdiv(width, INT8_BLOCK))
        self._launch(
            quantise_rows,
            (rows,),
            x,
            self._signs,
            qx,
            x_scales,
            width,
            BLOCKS=blocks,
            num_warps=min(max(blocks // 4, 1), 16),
        )
        return qx, x_scales

    def _experts(self, x: Tensor, sizes: Tensor, tokens: Tensor, bank: Bank) -> Tensor:
        inner = self._scratch("inner", self.dtype, len(tokens), bank.down.inputs)
        outputs = self._scratch("outputs", self.dtype, len(tokens), bank.down.outputs)
        self._gemm(x, bank.gate_up, inner, sizes, tokens)
        self._gemm(inner, bank.down, outputs, sizes)
        return outputs

    def _gemm(
        self,
        x: Tensor,
        matrix: Matrix,
        out: Tensor,
        sizes: Tensor | None = None,
        tokens: Tensor | None = None,
    ) -> None:
        rows = len(out)
        groups = 1 if sizes is None else len(sizes)
        height, activation = height_for(rows, groups), matrix.activation or Activation()
        inputs, x_scales = matrix.inputs, None
        if matrix.format.int8_inputs:
            x, x_scales = self._quantised(x)
            inputs = x.shape[1]
        kind = activation.kind if matrix.activation else None
        tile = gemm_tile(height, inputs, kind, matrix.format, self.dtype, self._shared_bytes)
        most_tiles = min(cdiv(rows, tile["HEIGHT"]) + groups - 1, rows)
        self._launch(
            grouped_gemm,
            (most_tiles * cdiv(matrix.outputs, tile["WIDTH"]), matrix.heads),
            *(x, x_scales, tokens, sizes, matrix.distances),
            *(matrix.values, matrix.scales, matrix.bias, out),
            *(rows, groups, inputs, matrix.outputs, out.shape[1], matrix.up_distance),
            *(float(activation.slope), float(activation.limit), float(activation.offset)),
            GROUPS=1 if matrix.distances is None else next_power_of_2(len(matrix.distances)),
            **tile,
        )

    def _combine(self, outputs: Tensor, places: Tensor, weights: Tensor, out: Tensor) -> None:
        (tokens, width), top_k = out.shape, weights.shape[1]
        grid = tokens, cdiv(width, COMBINE_COLUMNS)
        self._launch(weighted_sum, grid, outputs, places, weights, out, width, TOP_K=top_k)

    def _rounded(self, x: Tensor) -> Tensor:
        if x.dtype == self.dtype:
            return x
        return self._scratch("rounded", self.dtype, *x.shape).copy_(x)

    def _upload(self, name: Hashable, array: NDArray[Any]) -> Tensor:
        source = as_tensor(array)
        return self._scratch(name, source.dtype, *source.shape).copy_(source, non_blocking=True)

    def _scratch(self, name: Hashable, dtype: torch.dtype, rows: int, *shape: int) -> Tensor:
        """A reused buffer [rows, *shape], which starts as zeros."""
        buffer = self._buffers.get((name, shape))
        if buffer is None or len(buffer) < rows:
            buffer = self.device.empty(next_power_of_2(rows), *shape, dtype=dtype).zero_()
            self._buffers[name, shape] = buffer
            self.clear_captures()
        return buffer[:rows]
