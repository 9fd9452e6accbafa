"""Weights packed into the panels that the tile reads, each followed by its bias and scales."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from moeray.kernels.cpu.arrays import zeros
from moeray.kernels.cpu.codegen import tagged
from moeray.kernels.cpu.grouped_gemm import GATED_COLUMNS, GELU, RELU
from moeray.kernels.cpu.int8 import WEIGHT_OFFSET
from moeray.kernels.cpu.panels import (
    BAND,
    BANDS,
    PANEL,
    SCALE_BYTES,
    block_bytes,
    coded_places,
)
from moeray.kernels.devices import element_type
from moeray.kernels.jit import Array, kernel
from moeray.model.spec import Activation, ExpertSpec
from moeray.quant.formats import PLAIN, ExpertWeights, Format, Weight
from moeray.quant.int8 import int8_width
from moeray.quant.small_floats import Code


@dataclass(frozen=True)
class Matrix:
    """One or more packed matrices of the same shape, as `grouped_gemm` takes them."""

    example: Array  # one of them, for its type and shape: [bands, panels, ...]
    bias: Array  # an example too: [panels * PANEL], or empty
    scales: Array  # the same, for int8
    addresses: Array
    outputs: int
    activation: Array  # SwiGLU's slope, limit and offset; one number for RELU or GELU; or empty
    format: Format


@dataclass(frozen=True)
class Bank:
    """One layer's packed experts."""

    gate_up: Matrix
    down: Matrix
    slots: Mapping[int, Tensor]  # keeps the addresses alive


@dataclass(frozen=True)
class Layout:
    """The layout of one packed matrix in memory: its panels, then any bias and int8 scales.

    With a gated `activation`, the gate and up matrices each have half of every panel.
    """

    outputs: int
    inputs: int
    dtype: torch.dtype
    format: Format = PLAIN
    bias: bool = False
    activation: Activation | None = None

    @property
    def _columns(self) -> int:
        return GATED_COLUMNS if self.activation and self.activation.gated else PANEL

    @cached_property
    def _shape(self) -> tuple[int, ...]:
        panels, per_word = -(-self.outputs // self._columns), 4 // self.dtype.itemsize
        if code := self.format.code:
            return 1, panels, -(-self.inputs // code.block), block_bytes(code)
        if self.format.int8_inputs:
            return BANDS, panels, int8_width(self.inputs) // 4, BAND, 4
        return BANDS, panels, -(-self.inputs // per_word), BAND, per_word

    @cached_property
    def _element(self) -> np.dtype[np.generic]:
        if self.format.int8_inputs:
            return np.dtype(np.uint8)
        if self.format.code:
            return tagged(np.uint8, self.format.name)
        return element_type(self.dtype)

    @cached_property
    def _ends(self) -> list[int]:
        """The offsets at which the panels, the bias and the scales end."""
        panels, floats = math.prod(self._shape) * self._element.itemsize, 4 * PANEL * self._shape[1]
        bias = floats if self.bias else 0
        scales = floats if self.format.int8_inputs else 0
        return list(accumulate([panels, bias, scales]))

    @property
    def size(self) -> int:
        return self._ends[-1]

    def matrix(self, memory: Array, addresses: Array) -> Matrix:
        """Describes the matrices at `addresses`. `memory` is that of any one of them."""
        panels, bias, scales, _ = np.split(memory, self._ends)
        numbers = np.array(_numbers(self.activation) if self.activation else [], np.float32)
        example = panels.view(self._element).reshape(self._shape)
        return Matrix(
            example,
            bias.view(np.float32),
            scales.view(np.float32),
            addresses,
            self.outputs,
            numbers,
            self.format,
        )

    def fill(self, memory: Array, *weights: Weight) -> None:
        """Packs one weight, or a gate and an up, into `memory`. Padding keeps the zeros there."""
        matrix = self.matrix(memory, memory[:0])
        for index, weight in enumerate(weights):
            columns = slice(index * self._columns, (index + 1) * self._columns)
            if weight.scales is None:
                self._fill_words(matrix.example, weight.values.to(self.dtype), columns)
            elif code := self.format.code:
                panels = matrix.example[0].view(np.uint8)
                self._fill_coded(panels, code, weight.values, weight.scales, columns)
            else:
                # In NumPy, because torch would wake its threads for each small matrix.
                unsigned = weight.values.numpy().view(np.uint8) ^ WEIGHT_OFFSET
                self._fill_words(matrix.example, torch.from_numpy(unsigned), columns)
                matrix.scales.reshape(-1, PANEL)[:, columns] = self._by_panel(weight.scales)
            if weight.bias is not None:
                matrix.bias.reshape(-1, PANEL)[:, columns] = self._by_panel(weight.bias.float())

    def _fill_words(self, panels: Array, values: Tensor, columns: slice) -> None:
        _pack_words(
            _words(values, np.uint32), panels.view(np.uint32)[..., 0], columns.start, self._columns
        )

    def _fill_coded(
        self, panels: Array, code: Code, values: Tensor, scales: Tensor, columns: slice
    ) -> None:
        count, blocks, _ = panels.shape
        lines = panels[..., :-SCALE_BYTES].view(np.uint16).reshape(count, blocks, -1, PANEL)
        _pack_codes(_words(values, np.uint16), lines, coded_places()[columns])
        if code.scales == "e8m0":
            panels[..., -SCALE_BYTES:][..., columns] = self._by_panel(scales).transpose(0, 2, 1)
        else:
            halves = slice(columns.start * 2 // PANEL, columns.stop * 2 // PANEL)
            own = scales.float().numpy()[np.arange(count) * self._columns // code.block]
            panels[..., -SCALE_BYTES:].view(np.float32)[..., halves] = own[..., None]

    def _by_panel(self, tensor: Tensor) -> Array:
        """Reshapes [outputs, ...] to [panels, columns, ...]."""
        if short := -len(tensor) % self._columns:
            tensor = torch.cat([tensor, tensor.new_zeros(short, *tensor.shape[1:])])
        array: Array = tensor.contiguous().unflatten(0, (-1, self._columns)).numpy()
        return array


@kernel
def _pack_words(words: Array, panels: Array, first: int, columns: int) -> None:
    """Put `words` [outputs, lines] into `columns` of each panel, from column `first` on."""
    for start in range(0, len(words), BAND):
        source, (panel, column) = words[start : start + BAND], divmod(start, columns)
        band = panels[(first + column) // BAND, panel]
        for line in range(words.shape[1]):
            for own in range(len(source)):
                band[line, own] = source[own, line]


@kernel
def _pack_codes(words: Array, panels: Array, places: Array) -> None:
    """Put `words` [outputs, lines] into `places` of `panels` [panels, blocks, lines, PANEL]."""
    lines = panels.shape[2]
    for start in range(0, len(words), len(places)):
        source, panel = words[start : start + len(places)], panels[start // len(places)]
        for line in range(words.shape[1]):
            target = panel[line // lines, line % lines]
            for column in range(len(source)):
                target[places[column]] = source[column, line]


def _numbers(activation: Activation) -> list[float]:
    """Encodes `activation` for `Matrix.activation`."""
    if activation.gated:
        return [activation.slope, activation.limit, activation.offset]
    return [RELU if activation.kind == "relu" else GELU]


def _words(matrix: Tensor, word: type[np.unsignedinteger[Any]]) -> Array:
    """Views each row's bytes as words, with zeros to fill the last one."""
    data = matrix.contiguous().view(torch.uint8)
    short = -data.shape[1] % np.dtype(word).itemsize
    return (functional.pad(data, (0, short)) if short else data).numpy().view(word)


def pack_matrices(layout: Layout, matrices: Sequence[Sequence[Weight]]) -> Matrix:
    """Packs `matrices` into new memory. Each is one weight, or a gate and an up."""
    memory = zeros((len(matrices), layout.size), np.uint8)
    for own, weights in zip(memory, matrices, strict=True):
        layout.fill(own, *weights)
    return layout.matrix(memory[0], memory.ctypes.data + layout.size * np.arange(len(matrices)))


class SlotLayout:
    """The layout of an expert's slot: its gate and up matrix, then its down matrix."""

    def __init__(self, experts: ExpertSpec, dtype: torch.dtype) -> None:
        self._count = experts.count
        self._down = Layout(experts.hidden, experts.width, dtype, experts.format, experts.bias)
        self._gate_up = replace(
            self._down, outputs=experts.width, inputs=experts.hidden, activation=experts.activation
        )
        self.size = self._gate_up.size + self._down.size

    def pack(self, weights: ExpertWeights, slot: Tensor) -> None:
        self._gate_up.fill(slot.numpy(), *weights.projections[:-1])
        self._down.fill(slot.numpy()[self._gate_up.size :], weights.down)

    def bank(self, slots: Mapping[int, Tensor]) -> Bank:
        addresses = np.zeros(self._count, np.int64)
        addresses[list(slots)] = [slot.data_ptr() for slot in slots.values()]
        memory, offset = next(iter(slots.values())).numpy(), self._gate_up.size
        down = self._down.matrix(memory[offset:], addresses + offset)
        return Bank(self._gate_up.matrix(memory, addresses), down, slots)
