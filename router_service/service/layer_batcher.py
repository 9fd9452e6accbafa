"""Runs requests for single layers. Those that arrive while one runs go together in the next hop."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import numpy as np

from moeray.errors import InvalidRequest, MoerayError
from moeray.kernels.interface import Rows
from moeray.model.moe import MoEBlock
from moeray.results import LayerOutput

Schedule = Callable[[Callable[[], list[LayerOutput]]], Future[list[LayerOutput]]]


@dataclass(eq=False)
class _Piece:
    layer: int
    arrays: list[Rows]  # the hidden states, and any experts and weights
    outcome: asyncio.Future[LayerOutput]


class Mixing:
    """Lives on the event loop. `schedule` runs work on the one thread that may use the mixer."""

    def __init__(self, mixer: MoEBlock, schedule: Schedule, step_tokens: int) -> None:
        self._mixer = mixer
        self._schedule = schedule
        self._step_tokens = step_tokens
        self._waiting: deque[_Piece] = deque()
        self._runner: asyncio.Task[None] | None = None

    async def mix(self, layer: int, *arrays: Rows) -> LayerOutput:
        """See `Mixer.mix`. A large request goes a step's worth at a time, so others get a turn."""
        outputs = []
        for start in range(0, len(arrays[0]), self._step_tokens):
            rows = [array[start : start + self._step_tokens] for array in arrays]
            self._waiting.append(piece := _Piece(layer, rows, asyncio.Future()))
            if not self._runner or self._runner.done():
                self._runner = asyncio.create_task(self._run())
            outputs.append(await piece.outcome)
            if not np.isfinite(outputs[-1].output).all():
                raise InvalidRequest("The layer's output is not finite: its input is too large.")
        return LayerOutput(
            *map(np.concatenate, zip(*(vars(o).values() for o in outputs), strict=True))
        )

    async def _run(self) -> None:
        while batch := self._take():
            try:
                outputs = await asyncio.wrap_future(self._schedule(partial(self._mix, batch)))
                for piece, output in zip(batch, outputs, strict=True):
                    if not piece.outcome.cancelled():
                        piece.outcome.set_result(output)
            except MoerayError as error:
                for piece in batch:
                    if not piece.outcome.cancelled():
                        piece.outcome.set_exception(error)

    def _take(self) -> list[_Piece]:
        """The oldest piece, and any like it that fit in the step."""
        batch: list[_Piece] = []
        waiting, self._waiting, room = self._waiting, deque(), self._step_tokens
        for piece in (piece for piece in waiting if not piece.outcome.cancelled()):
            first = batch[0] if batch else piece
            alike = (piece.layer, len(piece.arrays)) == (first.layer, len(first.arrays))
            if alike and len(piece.arrays[0]) <= room:
                batch.append(piece)
                room -= len(piece.arrays[0])
            else:
                self._waiting.append(piece)
        return batch

    def _mix(self, batch: list[_Piece]) -> list[LayerOutput]:
        arrays = map(np.concatenate, zip(*(piece.arrays for piece in batch), strict=True))
        whole = self._mixer.mix(batch[0].layer, *arrays)
        cuts = list(accumulate(len(piece.arrays[0]) for piece in batch[:-1]))
        parts = (np.split(array.copy(), cuts) for array in vars(whole).values())
        return [LayerOutput(*own) for own in zip(*parts, strict=True)]
