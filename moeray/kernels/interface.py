"""The operations that every back end provides.

Activations are float32 tensors on the back end's device. Weights, the KV cache and the `Rows` that
travel to and from the experts have its `dtype`. All are contiguous, and
results go into the caller's buffers.

On a tuned back end a row's result has the same bits whatever other rows are in the call.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeray.kernels.devices import Device
from moeray.model.spec import Activation, AttentionSpec, ExpertSpec, GateSpec
from moeray.quant.formats import ExpertWeights, Weight

PAGE_TOKENS = 64
NO_WINDOW = 1 << 30

Indices = NDArray[np.int32]
Rows = NDArray[Any]  # [rows, hidden] in host memory, of `element_type(dtype)`

# Each back end has types of its own for these.
Matrix = TypeVar("Matrix")  # a packed linear layer
KVCache = TypeVar("KVCache")  # one layer's keys and values
Bank = TypeVar("Bank")  # one layer's packed experts
Gate = TypeVar("Gate")  # a packed gate
Table = TypeVar("Table")  # a step's `AttentionMetadata`, where the kernels can read it


@dataclass(frozen=True)
class AttentionMetadata:
    """The places of a step's rows in the KV cache. Each sequence's rows are consecutive."""

    starts: Indices  # [sequences + 1] first row of each sequence, then the number of rows
    positions: Indices  # [rows] position of each row in its sequence
    pages: Indices  # [sequences, pages] the page that holds each PAGE_TOKENS positions


class Groups(NamedTuple):
    """The groups of a grouped GEMM: assignments of a token to an expert, sorted by expert."""

    sizes: Indices  # [groups, 2] an expert, and how many consecutive assignments go to it
    tokens: Indices  # [assignments] the input row of each


@dataclass(frozen=True)
class SpanNorm:
    """RMS norms over runs of a row's columns, such as each head of the queries and keys."""

    spans: Tensor  # int32 [spans, 2] the first column of each, and its width
    weight: Tensor  # one for each column, up to the end of the last span
    epsilon: float


class Backend(Protocol[Matrix, Gate, KVCache, Table, Bank]):
    """One device's kernels, with its own layouts for matrices, caches and banks of experts.

    A back end keeps scratch memory, so one thread calls it at a time.
    """

    name: str  # back ends of one name give the same bits
    dtype: torch.dtype
    device: Device
    warm_up_rows: tuple[int, ...]  # calls of these sizes compile every kernel that it may use

    def pack(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Matrix:
        """Prepare `weight` [outputs, inputs], `bias` and an ungated `activation` for `linear`."""

    def pack_gated(self, gate: Tensor, up: Tensor) -> Matrix:
        """Prepare two weights for `linear`, which then gives the SwiGLU of their products."""

    def pack_by_head(self, weight: Tensor) -> Matrix:
        """Prepare `weight` [heads, outputs, inputs] for `linear_by_head`."""

    def pack_gate(self, spec: GateSpec, weight: Weight) -> Gate:
        """Prepare `weight` [experts, hidden] for `gate`, which computes in float32."""

    def new_kv_cache(self, attention: AttentionSpec, pages: int) -> KVCache:
        """Reserve one layer's keys and values."""

    def release_pages(self, cache: KVCache, pages: range) -> None:
        """Let the memory of `pages` go back to the system. Nobody needs what they hold."""

    def page_table(self, metadata: AttentionMetadata, key: Hashable) -> Table:
        """Prepare a step's `metadata`. The table is valid until the next one with that `key`."""

    def expert_bytes(self, experts: ExpertSpec) -> int:
        """The size of the slot that holds one packed expert."""

    def pack_expert(self, experts: ExpertSpec, weights: ExpertWeights, slot: Tensor) -> None:
        """Write an expert, in its own format, into `slot`: uint8 [expert_bytes] on the device.

        On the host, the slot must hold zeros or an earlier copy of an expert.
        """

    def new_bank(self, experts: ExpertSpec, slots: Mapping[int, Tensor]) -> Bank:
        """Gather one layer's slots, by expert id, for `run_experts`. The slots are not copied."""

    def run_captured(self, key: Hashable, work: Callable[[], None]) -> None:
        """Run `work`, or replay it. For one `key` it makes the same calls on the same buffers.

        A replay has only the calls to this back end, and never those to `embed`, `to_host` or
        `combine`. With None as its key, `work` just runs.
        """

    def clear_captures(self) -> None:
        """Drop every replay, and with it any memory that only it keeps alive."""

    def embed(
        self, tokens: Indices, table: Tensor, scale: float, residual: Tensor, update: Tensor
    ) -> None:
        """Start `residual` as `scale * table[tokens]`, and `update` as zeros."""

    def add_rms_norm(
        self,
        residual: Tensor,
        update: Tensor,
        scale: float,
        weight: Tensor,
        epsilon: float,
        out: Tensor,
    ) -> None:
        """Add `scale * update` to `residual`, and write the sum's RMS norm. All [rows, hidden]."""

    def norm_spans(self, x: Tensor, norm: SpanNorm) -> None:
        """Normalise parts of each row of `x`, in place."""

    def linear(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Multiply `x` [rows, inputs] into `out` [rows, outputs]."""

    def linear_by_head(self, x: Tensor, matrix: Matrix, out: Tensor) -> None:
        """Multiply each head's part of a row of `x` by its own matrix, into the start of `out`."""

    def copy_columns(self, x: Tensor, out: Tensor) -> None:
        """Copy each row of `x` into the end of that row of `out`."""

    def rope_and_cache(self, qkv: Tensor, rotations: Tensor, table: Table, cache: KVCache) -> None:
        """Rotate queries in place, and store rotated keys and the values.

        qkv: [rows, qkv_width], all query heads, then key heads, then any value heads.
        rotations: [positions, 2, rotated width / 2], cosines then sines.
        """

    def attention(
        self, qkv: Tensor, table: Table, cache: KVCache, sinks: Tensor | None, out: Tensor
    ) -> None:
        """Attend causally from the queries in `qkv` into `out` [rows, heads * v_head_dim]."""

    def gate(self, x: Tensor, gate: Gate, topk_ids: Tensor, topk_weights: Tensor) -> None:
        """Choose each row's `topk_ids`, int32 [rows, top_k], and their `topk_weights`.

        The best expert comes first, and ties go to the lowest id. A row of NaN gets valid ids.
        """

    def to_host(self, x: Tensor) -> Rows:
        """Copy `x` [rows, hidden] to the host in `dtype`, and wait. Valid until the next call."""

    def run_experts(self, x: Rows, groups: Groups, bank: Bank, out: Rows) -> None:
        """Run each assignment's row of `x` [rows, hidden] into `out` [assignments, hidden]."""

    def combine(self, parts: Sequence[Rows], rows: Indices, weights: Tensor, out: Tensor) -> None:
        """Add up each token's expert outputs, weighted and in rank order.

        parts: each [assignments, hidden]; `rows` [tokens, top_k] indexes their concatenation.
        """


AnyBackend = Backend[Any, Any, Any, Any, Any]


def warm_up_sizes(backend: AnyBackend, max_rows: int) -> list[int]:
    """The numbers of rows to warm up with.

    A GPU also runs its largest call, so that it cannot run out of memory in a request.
    """
    sizes = {min(rows, max_rows) for rows in backend.warm_up_rows}
    if backend.device.kind == "cuda":
        sizes.add(max_rows)
    return sorted(sizes)
