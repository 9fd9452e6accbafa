"""Has the router's kernels compiled, and its memory taken, before a request waits for them."""

import numpy as np

from moeray.kernels.grouping import group_assignments
from moeray.kernels.interface import AnyBackend, AttentionMetadata, Indices, Rows, warm_up_sizes
from moeray.model.batch import Batch
from moeray.model.decoder import LOGIT_ROWS, Decoder
from moeray.model.moe import MoEBlock


class Echo:
    """Experts that return their input, so that the pool is not needed and its load not counted."""

    def __init__(self, experts: int) -> None:
        self._holds = np.ones((1, experts), np.bool_)

    def send(self, layer: int, hidden: Rows, choices: Indices) -> tuple[list[Rows], Indices]:
        grouping = group_assignments(choices, self._holds, np.ones(1))
        return [hidden[grouping.groups[0].tokens]], grouping.rows

    def receive(self, hop: tuple[list[Rows], Indices]) -> tuple[list[Rows], Indices]:
        return hop

    def settle(self) -> None:
        pass


def warm_up(decoder: Decoder, backend: AnyBackend, max_rows: int) -> None:
    """Every row is the first token of a sequence, and they all use one page."""
    for rows in warm_up_sizes(backend, max_rows):
        zeros = np.zeros(rows, np.int32)
        paging = AttentionMetadata(
            np.arange(rows + 1, dtype=np.int32), zeros, zeros.reshape(rows, 1)
        )
        hidden, _ = decoder.run(Batch(zeros, dict.fromkeys(decoder.spec.windows, paging)))
        decoder.logits(hidden[:LOGIT_ROWS])


def warm_up_mixer(mixer: MoEBlock, backend: AnyBackend, max_rows: int) -> None:
    for rows in warm_up_sizes(backend, max_rows):
        mixer.mix(0, np.zeros((rows, mixer.workspace.spec.hidden), np.float32))
