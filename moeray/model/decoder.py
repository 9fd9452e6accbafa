"""The one decoder. It reads top to bottom: embed, then attend, gate and mix for each layer."""

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from moeray.kernels.interface import AnyBackend, Indices
from moeray.model.activations import Activations
from moeray.model.batch import Batch, cut
from moeray.model.moe import MoEBlock
from moeray.model.overlap import Overlap
from moeray.model.spec import CacheSize, ModelSpec, RopeSpec
from moeray.model.weights import Weights

LOGIT_ROWS = 64


class Decoder:
    """Results are views of its buffers, valid until the next call."""

    def __init__(
        self,
        spec: ModelSpec,
        weights: Weights,
        backend: AnyBackend,
        mixer: MoEBlock,
        cache: CacheSize,
    ) -> None:
        self.spec = spec
        self.mixer = mixer
        self.overlap = Overlap()
        self._weights = weights
        self._backend = backend
        self._workspace = mixer.workspace
        logits = backend.device.empty(LOGIT_ROWS, spec.vocab_size)
        self._logits = [logits[:rows] for rows in range(LOGIT_ROWS + 1)]
        self._caches = [
            backend.new_kv_cache(layer, cache.pages[layer.window]) for layer in spec.layers
        ]
        ropes = {layer.rope for layer in spec.layers}
        tables = {rope: backend.device.copy(_rotations(rope, cache.positions)) for rope in ropes}
        self._rotations = [tables[layer.rope] for layer in spec.layers]

    def run(self, step: Batch) -> tuple[Tensor, Indices]:
        """What `logits` takes [rows, hidden], and the routing [MoE layers, rows, top_k]."""
        rows = len(step.tokens)
        buffers = self._workspace.for_rows(range(rows))
        tokens, scale = step.tokens, self.spec.embedding_scale
        self._backend.embed(
            tokens, self._weights.embedding, scale, buffers.residual, buffers.update
        )
        try:
            with self.overlap.micro_batches(rows) as count:
                parts = cut(step, count).items()
                _take_turns(self._layers(n, *part, count > 1) for n, part in enumerate(parts))
        finally:
            self.mixer.experts.settle()
        self._add_and_norm(self._weights.norm, buffers)
        return buffers.normed, buffers.routing

    def logits(self, hidden: Tensor) -> NDArray[np.float32]:
        """From at most LOGIT_ROWS of `run`'s rows, [rows, vocabulary]."""
        logits = self._logits[len(hidden)]
        self._backend.linear(hidden, self._weights.head, logits)
        return self._backend.device.fetch(logits)

    def release(self, unused: Mapping[int | None, list[range]]) -> None:
        """Let the memory of each window's `unused` pages go."""
        for layer, cache in zip(self.spec.layers, self._caches, strict=True):
            for pages in unused[layer.window]:
                self._backend.release_pages(cache, pages)

    def _layers(self, number: int, rows: range, step: Batch, overlapped: bool) -> Iterator[None]:
        """Take one micro-batch through every layer, pausing while it is with the experts."""
        backend, buffers = self._backend, self._workspace.for_rows(rows)
        shape = (number, rows.start, rows.stop, step.sequences) if step.recurs else None
        tables = {w: backend.page_table(paging, (number, w)) for w, paging in step.paging.items()}
        for layer, attention in enumerate(self.spec.layers):
            first_half = partial(self._first_half, layer, tables[attention.window], buffers)
            backend.run_captured(shape and (layer, shape), first_half)
            yield from self.mixer.finish(layer, buffers, overlapped)

    def _first_half(self, layer: int, table: object, buffers: Activations) -> None:
        """All that comes before the hop. None of it waits for the device."""
        backend, spec, weights = self._backend, self.spec.layers[layer], self._weights.layers[layer]
        qkv, attended = buffers("qkv", spec.qkv_width), buffers("attended", spec.output_width)
        self._add_and_norm(weights.attention_norm, buffers)
        weights.heads.project(buffers, qkv)
        backend.rope_and_cache(qkv, self._rotations[layer], table, self._caches[layer])
        backend.attention(qkv, table, self._caches[layer], weights.sinks, attended)
        backend.linear(weights.heads.outputs(buffers, attended), weights.output, buffers.update)
        self._add_and_norm(weights.gate_norm, buffers)
        self.mixer.begin(layer, buffers)

    def _add_and_norm(self, weight: Tensor, buffers: Activations) -> None:
        scale, epsilon = self.spec.residual_scale, self.spec.norm_epsilon
        self._backend.add_rms_norm(
            buffers.residual, buffers.update, scale, weight, epsilon, buffers.normed
        )


def _take_turns(passes: Iterable[Iterator[None]]) -> None:
    """None overtakes an earlier one, whose keys and values it may attend to."""
    for _ in zip_longest(*passes):
        pass


def _rotations(rope: RopeSpec, positions: int) -> Tensor:
    """[positions, 2, frequencies]. The angles are float32, as they were in training."""
    angles = torch.outer(torch.arange(positions).float(), torch.tensor(rope.frequencies))
    return torch.stack([angles.cos(), angles.sin()], dim=1).mul_(rope.amplitude)
