"""A step's rows, and how they are split into micro-batches."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from moeray.kernels.interface import AttentionMetadata, Indices

# In rows. Triton compiles a kernel again for a buffer that does not start on 16 bytes.
ALIGNMENT = 4
_FEW_ROWS = 12  # a token and the longest draft


@dataclass(frozen=True)
class Batch:
    """The rows of several sequences, packed with no padding."""

    token_ids: Indices  # [rows]
    metadata: Mapping[int | None, AttentionMetadata]  # for the layers of each window

    @property
    def num_rows(self) -> int:
        return len(self.token_ids)

    @property
    def num_sequences(self) -> int:
        return len(next(iter(self.metadata.values())).pages)

    @property
    def is_worth_capturing(self) -> bool:
        """Decodes and short drafts recur in a few shapes. Prefills come in too many."""
        if self.num_sequences == 1:
            return self.num_rows <= _FEW_ROWS
        return self.num_rows == self.num_sequences

    def split(self, count: int) -> dict[range, "Batch"]:
        """At most `count` runs of rows, in order. A cut may fall inside a sequence."""
        rows = self.num_rows
        if count == 1:
            return {range(rows): self}
        starts = {rows * part // count // ALIGNMENT * ALIGNMENT for part in range(count)}
        return {
            range(start, stop): Batch(
                self.token_ids[start:stop],
                {window: _slice(each, start, stop) for window, each in self.metadata.items()},
            )
            for start, stop in pairwise([*sorted(starts), rows])
        }


def _slice(metadata: AttentionMetadata, start: int, stop: int) -> AttentionMetadata:
    first, last = np.searchsorted(metadata.starts, [start, stop - 1], side="right") - 1
    starts = metadata.starts[first : last + 2].clip(start, stop) - start
    pages = metadata.pages[first : last + 1]
    return AttentionMetadata(starts, metadata.positions[start:stop], pages)
