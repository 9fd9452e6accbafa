"""A step's rows, and their cutting into micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from moeray.kernels.interface import AttentionMetadata, Indices

# Triton compiles a kernel again for a buffer that does not start on 16 bytes.
ALIGNMENT = 4
_FEW_ROWS = 12  # a token and the longest draft


@dataclass(frozen=True)
class Batch:
    """Chunks of several sequences, packed with no padding."""

    tokens: Indices  # [rows]
    paging: Mapping[int | None, AttentionMetadata]  # for the layers of each window

    @property
    def sequences(self) -> int:
        return len(next(iter(self.paging.values())).pages)

    @property
    def recurs(self) -> bool:
        """Decodes and short drafts do. Prefills come in too many sizes to be worth remembering."""
        rows = len(self.tokens)
        return rows == self.sequences or (self.sequences == 1 and rows <= _FEW_ROWS)


def cut(step: Batch, count: int) -> dict[range, Batch]:
    """At most `count` runs of rows, in order. A cut may fall inside a chunk."""
    rows = len(step.tokens)
    if count == 1:
        return {range(rows): step}
    starts = {rows * part // count // ALIGNMENT * ALIGNMENT for part in range(count)}
    return {
        range(start, stop): Batch(
            step.tokens[start:stop],
            {window: _part(paging, start, stop) for window, paging in step.paging.items()},
        )
        for start, stop in pairwise([*sorted(starts), rows])
    }


def _part(paging: AttentionMetadata, start: int, stop: int) -> AttentionMetadata:
    first, last = np.searchsorted(paging.starts, [start, stop - 1], side="right") - 1
    starts = paging.starts[first : last + 2].clip(start, stop) - start
    return AttentionMetadata(starts, paging.positions[start:stop], paging.pages[first : last + 1])
