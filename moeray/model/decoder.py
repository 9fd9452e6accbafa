"""The one decoder, which runs every family that a `ModelSpec` can describe."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from moeray.checkpoint.layout import read_outer
from moeray.checkpoint.tensors import Checkpoint
from moeray.experts.interface import AnyExperts
from moeray.kernels.interface import AnyBackend, AttentionMetadata, Indices, warm_up_sizes
from moeray.model.activations import Workspace
from moeray.model.batch import Batch
from moeray.model.layer import DecoderLayer, MicroBatch
from moeray.model.linear import pack_linear
from moeray.model.moe import MoEBlock
from moeray.model.norm import RMSNorm
from moeray.model.paged_attention import cos_sin_table
from moeray.model.spec import CacheSize, ModelSpec

LOGIT_ROWS = 64


class Decoder:
    """A model's weights and KV cache on one device, without the routed experts.

    `forward` and `logits` return views of its buffers, which are valid until the next such call.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        cache: CacheSize,
        max_rows: int,
        backend: AnyBackend,
    ) -> None:
        device, outer = backend.device, read_outer(checkpoint, spec)
        ropes = {layer.rope for layer in spec.layers}
        cos_sin = {rope: device.copy(cos_sin_table(rope, cache.positions)) for rope in ropes}

        self.embed_tokens = device.copy(outer.embed_tokens, backend.dtype)
        self.layers = [
            DecoderLayer(checkpoint, spec, n, cos_sin[each.rope], cache.pages[each.window], backend)
            for n, each in enumerate(spec.layers)
        ]
        self.norm = RMSNorm(outer.norm.float() / spec.logit_divisor, spec, backend)
        self.lm_head = pack_linear(backend, outer.lm_head)

        self.spec = spec
        self.cache_size = cache
        self.workspace = Workspace(spec, device, max_rows)
        self._max_rows = max_rows
        self.backend = backend
        logits = device.empty(LOGIT_ROWS, spec.vocab_size)
        self._logits = [logits[:rows] for rows in range(LOGIT_ROWS + 1)]

    @property
    def moe_blocks(self) -> list[MoEBlock]:
        return [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoEBlock)]

    def forward(self, batch: Batch, experts: AnyExperts, micro_batches: int = 1) -> Tensor:
        """From the batch's token ids to its final hidden states [rows, hidden]."""
        x, scale = self.workspace.for_rows(range(batch.num_rows)), self.spec.embedding_scale
        self.backend.embed(batch.token_ids, self.embed_tokens, scale, x.residual, x.output)
        parts = self._split(batch, micro_batches)
        try:
            for layer in self.layers:
                for part in parts:  # in order, since one may attend to an earlier one's rows
                    layer.forward(part, experts)
            for part in parts:
                part.wait_for_experts()
        finally:
            experts.end_step()
        self.norm.forward(x)
        return x.normed

    def logits(self, hidden: Tensor) -> NDArray[np.float32]:
        """From at most `LOGIT_ROWS` final hidden states to [rows, vocab_size], on the host."""
        logits = self._logits[len(hidden)]
        self.backend.linear(hidden, self.lm_head, logits)
        return self.backend.device.fetch(logits)

    def routing(self, rows: range) -> Indices:
        """A copy of the experts that rows of the last batch chose: [rows, MoE layers, top_k]."""
        topk_ids = self.workspace.topk_ids[:, rows.start : rows.stop]
        return topk_ids.cpu().numpy().transpose(1, 0, 2).copy()

    def release(self, free_pages: Mapping[int | None, list[range]]) -> None:
        """Give the system the memory of each window's `free_pages`."""
        for layer in self.layers:
            for pages in free_pages[layer.window]:
                self.backend.release_pages(layer.kv_cache, pages)

    def warm_up(self, experts: AnyExperts) -> None:
        """Compile its kernels and take its memory, before a request has to wait for that."""
        for rows in warm_up_sizes(self.backend, self._max_rows):
            # Every row is the first token of a sequence, and they all use one page.
            zeros = np.zeros(rows, np.int32)
            metadata = AttentionMetadata(
                np.arange(rows + 1, dtype=np.int32), zeros, zeros.reshape(-1, 1)
            )
            hidden = self.forward(Batch(zeros, dict.fromkeys(self.spec.windows, metadata)), experts)
            self.logits(hidden[:LOGIT_ROWS])

    def _split(self, batch: Batch, count: int) -> list[MicroBatch]:
        micro_batches = []
        for index, (rows, part) in enumerate(batch.split(count).items()):
            page_tables = {
                window: self.backend.page_table(metadata, (index, window))
                for window, metadata in part.metadata.items()
            }
            shape = index, rows.start, rows.stop, part.num_sequences
            activations = self.workspace.for_rows(rows)
            micro_batches.append(
                MicroBatch(activations, page_tables, shape if part.is_worth_capturing else None)
            )
        return micro_batches
