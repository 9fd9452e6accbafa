"""Runs one step: packs the chunks, calls the decoder, and turns its rows into updates."""

from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np
from torch import Tensor

from moeray.engine.sampling.sampler import Logits, score
from moeray.engine.scheduler import Chunk
from moeray.engine.sequence import EngineOutput, Sequence
from moeray.errors import MoerayError
from moeray.kernels.interface import AttentionMetadata
from moeray.model.batch import Batch
from moeray.model.decoder import LOGIT_ROWS, Decoder

Outcomes = dict[Sequence, list[EngineOutput | MoerayError]]

_DRAFT_MASK_SECONDS = 0.02  # a draft runs alone, so its wait for a mask holds up no other request


def pack(chunks: list[Chunk]) -> Batch:
    tokens = [token for c in chunks for token in c.sequence.tokens[c.start : c.end] + c.draft]
    positions = np.concatenate(
        [np.arange(c.start, c.start + c.rows, dtype=np.int32) for c in chunks]
    )
    starts = np.array([0, *accumulate(c.rows for c in chunks)], np.int32)
    paging = {}
    for window in chunks[0].pages:
        tables = [chunk.pages[window] for chunk in chunks]
        pages = np.zeros((len(tables), max(map(len, tables))), np.int32)
        for row, table in zip(pages, tables, strict=True):
            row[: len(table)] = table
        paging[window] = AttentionMetadata(starts, positions, pages)
    return Batch(np.array(tokens, np.int32), paging)


def run_step(decoder: Decoder, chunks: list[Chunk]) -> Outcomes:
    """Advance each sequence. Those in the middle of a prefill have nothing to report yet."""
    hidden, routing = decoder.run(pack(chunks))
    if chunks[0].draft:
        every_row = _logits(decoder, hidden, [*range(len(hidden))])
        return {chunks[0].sequence: _verify(chunks[0], every_row)}

    wanted: list[tuple[Sequence, int]] = []  # the positions whose logits are needed
    rows: list[int] = []
    first_row = 0
    for chunk in chunks:
        sequence, offset = chunk.sequence, first_row - chunk.start
        new = range(
            max(chunk.start, sequence.num_seen_tokens), chunk.end
        )  # the rest is recomputation
        sequence.num_seen_tokens = max(sequence.num_seen_tokens, chunk.end)
        if new and sequence.wants_routing:
            routed = routing[:, offset + new.start : offset + new.stop]
            sequence.routing.append(routed.transpose(1, 0, 2).copy())
        for position in new if sequence.prompt_logprobs is not None else new[-1:]:
            if sequence.prompt_logprobs is not None or position + 1 == len(sequence.tokens):
                wanted.append((sequence, position))
                rows.append(offset + position)
        first_row += chunk.end - chunk.start

    outcomes: Outcomes = {}
    for (sequence, position), logits in zip(wanted, _logits(decoder, hidden, rows), strict=True):
        if sequence in outcomes:
            continue
        if position + 1 < len(sequence.tokens) and np.isfinite(logits).all():
            following, top = sequence.tokens[position + 1], sequence.prompt_logprobs or 0
            sequence.prompt_scores.append(score(logits, following, top))
        elif outcome := _extend(sequence, logits):
            outcomes[sequence] = [outcome]
    return outcomes


def resume(held: Iterable[Sequence]) -> Outcomes:
    """Choose the tokens that were waiting for a mask, where that has come."""
    outcomes: Outcomes = {}
    for sequence in held:
        if sequence.held_logits is not None and sequence.sampler.is_ready():
            logits, sequence.held_logits = sequence.held_logits, None
            if outcome := _extend(sequence, logits):
                outcomes[sequence] = [outcome]
    return outcomes


def _verify(chunk: Chunk, rows: Iterator[Logits]) -> list[EngineOutput | MoerayError]:
    """Choose a token from each row, for as long as the next row was run on that very token."""
    sequence = chunk.sequence
    outcomes: list[EngineOutput | MoerayError] = []
    for logits, guess in zip(rows, [*chunk.draft, None], strict=True):
        sequence.num_seen_tokens += 1
        if not (outcome := _extend(sequence, logits, _DRAFT_MASK_SECONDS)):
            return outcomes
        outcomes.append(outcome)
        if isinstance(outcome, MoerayError) or outcome.finish_reason or outcome.token != guess:
            break
    sequence.proposer.note(len(chunk.draft), len(outcomes) - 1)
    return outcomes


def _logits(decoder: Decoder, hidden: Tensor, rows: list[int]) -> Iterator[Logits]:
    for start in range(0, len(rows), LOGIT_ROWS):
        own = rows[start : start + LOGIT_ROWS]
        yield from decoder.logits(hidden if len(own) == len(hidden) else hidden[own])


def _extend(
    sequence: Sequence, logits: Logits, wait: float = 0.0
) -> EngineOutput | MoerayError | None:
    """Choose its next token. If its mask is not there within `wait`, it keeps the logits."""
    if not np.isfinite(logits).all():
        return MoerayError("The model's logits for this request are not finite.")
    if not sequence.sampler.is_ready(wait):
        sequence.held_logits = logits.copy()
        return None
    token = token_score = None
    if sequence.max_tokens:
        try:
            token = sequence.sampler.choose(logits)
        except MoerayError as error:  # its grammar has run into a limit
            return error
        sequence.tokens.append(token)
        if sequence.logprobs is not None:
            token_score = score(logits, token, sequence.logprobs)
    routing = np.concatenate(sequence.routing) if sequence.routing else None
    update = EngineOutput(
        token, token_score, sequence.prompt_scores, routing, sequence.finish_reason()
    )
    sequence.prompt_scores, sequence.routing = [], []
    return update
