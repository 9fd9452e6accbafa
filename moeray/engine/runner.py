"""Executes a step: packs its chunks into a batch, runs the decoder, and samples from the logits."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, islice

import numpy as np
from torch import Tensor

from moeray.engine.chunk import Chunk, ChunkOutput
from moeray.engine.overlap import Overlap
from moeray.engine.sampling.sampler import Logits
from moeray.errors import MoerayError
from moeray.experts.interface import AnyExperts
from moeray.kernels.interface import AttentionMetadata
from moeray.model.batch import Batch
from moeray.model.decoder import LOGIT_ROWS, Decoder

_DRAFT_MASK_SECONDS = 0.02  # a draft runs alone, so its wait for a mask holds up no other request


class ModelRunner:
    """The device's half of the engine.

    It reads sequences and never changes them. Only their samplers move on, with each token drawn.
    """

    def __init__(self, decoder: Decoder, experts: AnyExperts, overlap: Overlap) -> None:
        self.decoder = decoder
        self._experts = experts
        self.overlap = overlap

    def execute(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        """One output for each chunk."""
        outputs = {chunk.sequence: ChunkOutput() for chunk in chunks}
        if with_rows := [chunk for chunk in chunks if chunk.num_rows]:
            self._run(with_rows, [outputs[chunk.sequence] for chunk in with_rows])
        for chunk in chunks:
            if (held_logits := chunk.sequence.held_logits) is not None:
                _sample(chunk, iter([held_logits]), outputs[chunk.sequence])
        return list(outputs.values())

    def _run(self, chunks: list[Chunk], outputs: list[ChunkOutput]) -> None:
        batch = _pack(chunks)
        with self.overlap.micro_batches(batch.num_rows) as count:
            hidden = self.decoder.forward(batch, self._experts, count)

        wanted_rows: list[int] = []
        first_row = 0
        for chunk, output in zip(chunks, outputs, strict=True):
            offset = first_row - chunk.start  # from a position to its row
            wanted_rows += [offset + p for p in (*chunk.scored_positions, *chunk.sampled_positions)]
            if chunk.sequence.wants_routing and (new := chunk.new_positions):
                output.routing = self.decoder.routing(range(offset + new.start, offset + new.stop))
            first_row += chunk.num_rows

        all_logits = self._logits(hidden, wanted_rows)
        for chunk, output in zip(chunks, outputs, strict=True):
            logits = islice(all_logits, len(chunk.scored_positions) + len(chunk.sampled_positions))
            _sample(chunk, logits, output)
            for _ in logits:  # skip the rows after a rejected guess or an error
                pass

    def _logits(self, hidden: Tensor, rows: list[int]) -> Iterator[Logits]:
        """A few rows at a time, because a long prompt's logits would take gigabytes."""
        for start in range(0, len(rows), LOGIT_ROWS):
            some = rows[start : start + LOGIT_ROWS]
            is_every_row = len(some) == len(hidden)
            yield from self.decoder.logits(hidden if is_every_row else hidden[some])


def _pack(chunks: list[Chunk]) -> Batch:
    token_ids = [token for chunk in chunks for token in chunk.token_ids]
    positions = np.concatenate(
        [np.arange(chunk.start, chunk.start + chunk.num_rows, dtype=np.int32) for chunk in chunks]
    )
    starts = np.array([0, *accumulate(chunk.num_rows for chunk in chunks)], np.int32)
    metadata = {}
    for window in chunks[0].page_tables:
        tables = [chunk.page_tables[window] for chunk in chunks]
        pages = np.zeros((len(tables), max(map(len, tables))), np.int32)
        for row, table in zip(pages, tables, strict=True):
            row[: len(table)] = table
        metadata[window] = AttentionMetadata(starts, positions, pages)
    return Batch(np.array(token_ids, np.int32), metadata)


def _sample(chunk: Chunk, logits: Iterator[Logits], output: ChunkOutput) -> None:
    """Fill in `output` from the logits of the chunk's scored positions, then its sampled ones."""
    finite_logits = map(_require_finite, logits)
    try:
        _score_prompt(chunk, finite_logits, output)
        _draw_tokens(chunk, finite_logits, output)
    except MoerayError as error:  # or else its grammar has run into a limit
        output.error = error.with_traceback(None)


def _score_prompt(chunk: Chunk, logits: Iterable[Logits], output: ChunkOutput) -> None:
    sequence = chunk.sequence
    for position, row in zip(chunk.scored_positions, logits, strict=False):
        following, top = sequence.token_ids[position + 1], sequence.prompt_logprobs or 0
        output.prompt_scores.append(sequence.sampler.score(row, following, top))


def _draw_tokens(chunk: Chunk, logits: Iterable[Logits], output: ChunkOutput) -> None:
    """Draw a token from each row, for as long as the next row was run on that very token."""
    sequence, sampler = chunk.sequence, chunk.sequence.sampler
    patience = _DRAFT_MASK_SECONDS if chunk.draft else 0.0
    for row, guess in zip(logits, [*chunk.draft, None], strict=False):
        if not sampler.is_ready(patience):
            output.held_logits = row.copy()
            return
        token = sampler.choose(row)
        score = None if sequence.logprobs is None else sampler.score(row, token, sequence.logprobs)
        output.sampled.append((token, score))
        if token != guess or token in sequence.end_tokens:
            return
        output.num_accepted += 1


def _require_finite(logits: Logits) -> Logits:
    if not np.isfinite(logits).all():
        raise MoerayError("The model's logits for this request are not finite.")
    return logits
