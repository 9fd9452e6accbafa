"""Presents the CPU kernels as a `Backend`."""

from collections.abc import Hashable, Mapping, Sequence

import numba
import numpy as np
import torch
from torch import Tensor

from moeray.kernels.cpu.attention import QUERY_ROWS, SPAN_PAGES, paged_attention
from moeray.kernels.cpu.gating import select_experts
from moeray.kernels.cpu.kv_cache import KVCache, rotate_and_store
from moeray.kernels.cpu.matrices import Bank, Layout, Matrix, SlotLayout, pack_matrices
from moeray.kernels.cpu.panels import PANEL
from moeray.kernels.cpu.rounding import platform_suffix
from moeray.kernels.cpu.rows import (
    add_rms_norm,
    convert,
    embed,
    locate,
    norm_spans,
    place_blocks,
    weighted_sum,
)
from moeray.kernels.cpu.runner import Runner, by_head, one_group, padded
from moeray.kernels.cpu.target import cpu_has, has_vnni
from moeray.kernels.devices import Device, as_array, element_type
from moeray.kernels.interface import (
    NO_WINDOW,
    PAGE_TOKENS,
    AttentionMetadata,
    Groups,
    Indices,
    Rows,
    SpanNorm,
)
from moeray.kernels.jit import Array
from moeray.kernels.quantise import quantise
from moeray.kernels.replays import Work
from moeray.model.spec import (
    Activation,
    AttentionSpec,
    ExpertSpec,
    GateSpec,
    Quantize,
    router_format,
)
from moeray.quant.formats import ExpertWeights, Weight

Gate = tuple[GateSpec, Matrix, Array]  # the array is the bias on the ranking, or empty

_NONE = np.zeros(0, np.float32)


class CpuBackend:
    """The tuned `Backend` for CPUs. Its bits do not depend on `threads`."""

    device = Device()
    warm_up_rows: tuple[int, ...] = (1,)

    def __init__(
        self,
        dtype: torch.dtype,
        threads: int,
        dot_products: bool | None = None,
        quantize: Quantize | None = None,
    ) -> None:
        """`dot_products` chooses AVX-512 BF16 and VNNI, or neither. By default the CPU decides."""
        if dot_products is None:
            bf16_dots, vnni = cpu_has("avx512bf16"), has_vnni()
        else:
            bf16_dots = vnni = dot_products
        paired = bf16_dots and dtype == torch.bfloat16
        self.name = "cpu/avx512-bf16" if paired else "cpu/portable"
        if quantize and vnni:
            self.name += "+vnni"
        self.name += platform_suffix()
        self.dtype = dtype
        self._format = router_format(quantize)
        self._threads = threads
        self._stored = element_type(dtype)
        self._operand = np.uint16 if paired else np.float32
        self._page_columns = 1
        self._runner = Runner(threads, vnni)
        self._run = self._runner.calls.run
        self._scratch = self._runner.scratch
        self._threads_for = self._runner.threads_for

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        return self._pack([Weight(weight, bias=bias)], activation)

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        return self._pack([Weight(gate), Weight(up)], Activation())

    def pack_by_head(self, weight: Tensor) -> Matrix:
        _, outputs, inputs = weight.shape
        return pack_matrices(Layout(outputs, inputs, self.dtype), [[Weight(own)] for own in weight])

    def pack_gate(self, spec: GateSpec, weight: Weight) -> Gate:
        choice_bias = _NONE
        if spec.bias == "choice" and weight.bias is not None:
            choice_bias, weight = as_array(self.device.copy(weight.bias)), Weight(weight.values)
        count, hidden = weight.values.shape
        layout = Layout(count, hidden, torch.float32, bias=weight.bias is not None)
        return spec, pack_matrices(layout, [[weight]]), choice_bias

    def new_kv_cache(self, attention: AttentionSpec, pages: int) -> KVCache:
        return KVCache.reserve(attention, pages, self._stored, self._threads)

    def release_pages(self, cache: KVCache, pages: range) -> None:
        for arena in cache.paged:
            arena.give_back(pages)

    def page_table(self, metadata: AttentionMetadata, key: Hashable) -> AttentionMetadata:
        """Copies `metadata` into buffers that a replay can find again."""
        sequences, columns = metadata.pages.shape
        self._page_columns = max(self._page_columns, 1 << columns.bit_length())
        table = AttentionMetadata(
            self._scratch(("starts", key), sequences + 1, (), np.int32),
            self._scratch(("positions", key), len(metadata.positions), (), np.int32),
            self._scratch(("pages", key), sequences, (self._page_columns,), np.int32),
        )
        table.starts[:], table.positions[:] = metadata.starts, metadata.positions
        table.pages[:, :columns] = metadata.pages
        return table

    def expert_bytes(self, experts: ExpertSpec) -> int:
        return SlotLayout(experts, self.dtype).size

    def pack_expert(self, experts: ExpertSpec, weights: ExpertWeights, slot: Tensor) -> None:
        SlotLayout(experts, self.dtype).pack(weights, slot)

    def new_bank(self, experts: ExpertSpec, slots: Mapping[int, Tensor]) -> Bank:
        return SlotLayout(experts, self.dtype).bank(slots)

    def run_captured(self, key: Hashable, work: Work) -> None:
        self._runner.replays.run(key, work)

    def clear_captures(self) -> None:
        self._runner.replays.clear()

    def embed(
        self, tokens: Indices, table: Tensor, scale: float, residual: Tensor, update: Tensor
    ) -> None:
        embed(tokens, as_array(table), float(scale), as_array(residual), as_array(update))

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        out: Tensor,
    ) -> None:
        stream = as_array(residual)
        self._run(
            add_rms_norm,
            self._threads_for(len(stream)),
            stream,
            as_array(update),
            float(scale),
            as_array(weight),
            float(epsilon),
            as_array(out),
        )

    def norm_spans(self, x: Tensor, norm: SpanNorm) -> None:
        rows, spans, weight = as_array(x), as_array(norm.spans), as_array(norm.weight)
        self._run(
            norm_spans, self._threads_for(len(rows)), rows, spans, weight, float(norm.epsilon)
        )

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        rows = as_array(x)
        groups = one_group(len(rows))
        self._runner.gemm(self._threads, rows, groups, matrix, self._operand, as_array(out))

    def linear_by_head(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        rows, heads = len(x), len(matrix.addresses)
        products = self._scratch("by head", heads * rows, (matrix.outputs,), np.float32)
        inputs = as_array(x).reshape(rows * heads, -1)
        self._runner.gemm(
            self._threads, inputs, by_head(rows, heads), matrix, self._operand, products
        )
        self._run(place_blocks, self._threads_for(rows), products, as_array(out), 0)

    def copy_columns(self, x: Tensor, out: Tensor) -> None:
        first = out.shape[1] - x.shape[1]
        self._run(place_blocks, self._threads_for(len(x)), as_array(x), as_array(out), first)

    def rope_and_cache(
        self, qkv: Tensor, rotations: Tensor, table: AttentionMetadata, cache: KVCache
    ) -> None:
        spec = cache.attention
        width = padded(max(spec.head_dim, spec.v_head_dim), PANEL)
        self._run(
            rotate_and_store,
            self._threads_for(len(table.positions)),
            as_array(qkv),
            as_array(rotations),
            table.starts,
            table.positions,
            table.pages,
            spec.heads,
            spec.head_dim,
            spec.stored_v_head_dim,
            cache.keys,
            cache.values,
            self._scratch("head", self._threads, (width,), self._stored),
        )

    def attention(
        self,
        qkv: Tensor,
        table: AttentionMetadata,
        cache: KVCache,
        sinks: Tensor | None,
        out: Tensor,
    ) -> None:
        spec, threads = cache.attention, self._threads
        group = spec.heads // spec.kv_heads
        while group % 2 == 0 and len(table.positions) * spec.heads // group < threads:
            group //= 2  # or some threads would have nothing to do
        rows, span = max(QUERY_ROWS, group), SPAN_PAGES * PAGE_TOKENS + 32
        self._run(
            paged_attention,
            threads,
            as_array(qkv),
            table.starts,
            table.positions,
            table.pages,
            spec.heads,
            group,
            spec.head_dim,
            spec.latent is not None,
            spec.window or NO_WINDOW,
            float(spec.scale),
            float(spec.value_scale),
            _NONE if sinks is None else as_array(sinks),
            cache.keys,
            cache.values,
            as_array(out),
            self._scratch("queries", threads, (rows, padded(spec.head_dim)), self._operand),
            self._scratch("scores", threads, (rows, span), np.float32),
            self._scratch("probs", threads, (rows, span), self._operand),
            self._scratch("states", threads, (rows, 2), np.float32),
            self._scratch("sums", threads, (rows, padded(spec.v_head_dim, PANEL)), np.float32),
        )

    def gate(self, x: Tensor, gate: Gate, topk_ids: Tensor, topk_weights: Tensor) -> None:
        rows, (spec, matrix, choice_bias) = as_array(x), gate
        threads = self._threads_for(len(rows) * matrix.example.shape[1])
        logits = self._scratch("logits", len(rows), (matrix.outputs,), np.float32)
        self._runner.gemm(threads, rows, one_group(len(rows)), matrix, np.float32, logits)
        self._run(
            select_experts,
            self._threads_for(len(rows)),
            logits,
            choice_bias,
            spec.scores == "sigmoid",
            spec.normalise,
            float(spec.scale),
            spec.top_groups,
            as_array(topk_ids),
            as_array(topk_weights),
            self._scratch("merits", self._threads, (matrix.outputs,), np.float32),
            self._scratch("totals", self._threads, (spec.groups,), np.float32),
        )

    def to_host(self, x: Tensor) -> Rows:
        rows = as_array(x)
        rounded = self._scratch("to host", len(rows), rows.shape[1:], self._stored)
        convert(rows, rounded)
        return rounded

    def run_experts(self, x: Rows, groups: Groups, bank: Bank, out: Rows) -> None:
        if self._threads > 1:  # or Numba would wake a thread for every core, not just for ours
            numba.set_num_threads(min(self._threads, numba.config.NUMBA_NUM_THREADS))
        count = len(groups.tokens)
        inner = self._scratch("inner", count, (bank.gate_up.outputs,), self._stored)
        operand = np.float32 if bank.down.format.code else self._operand
        self._runner.gemm(self._threads, x, groups, bank.gate_up, operand, inner)
        in_order = Groups(groups.sizes, one_group(count).tokens)
        self._runner.gemm(self._threads, inner, in_order, bank.down, operand, out)

    def combine(self, parts: Sequence[Rows], rows: Indices, weights: Tensor, out: Tensor) -> None:
        sources = self._scratch("sources", len(parts), (2,), np.int64)
        for index, part in enumerate(parts):
            locate(part, sources, index)
        threads = self._threads_for(len(rows))
        example = self._scratch("row", parts[0].shape[1], (), self._stored)
        self._run(weighted_sum, threads, sources, example, rows, as_array(weights), as_array(out))

    def _pack(self, weights: list[Weight], activation: Activation | None) -> Matrix:
        outputs, inputs = weights[0].values.shape
        weights = [quantise(weight, self._format) for weight in weights]
        has_bias = weights[0].bias is not None
        layout = Layout(outputs, inputs, self.dtype, self._format, has_bias, activation)
        return pack_matrices(layout, [weights])
