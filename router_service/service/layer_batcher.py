"""Batches requests for single layers: those that arrive during one hop go together in the next."""

import asyncio
from collections import deque
from dataclasses import dataclass
from functools import partial

import numpy as np

from moeray.engine.device_thread import DeviceThread
from moeray.errors import InvalidRequest, MoerayError
from moeray.experts.interface import AnyExperts
from moeray.kernels.interface import Rows
from moeray.model.moe_layers import MoELayers
from moeray.results import LayerOutput


@dataclass(eq=False)
class _Part:
    """At most a step's worth of one request's rows."""

    layer: int
    arrays: list[Rows]  # the hidden states, and any expert ids and weights
    result: asyncio.Future[LayerOutput]

    @property
    def num_rows(self) -> int:
        return len(self.arrays[0])

    def can_join(self, other: "_Part") -> bool:
        return self.layer == other.layer and len(self.arrays) == len(other.arrays)


class LayerBatcher:
    """The queue in front of `MoELayers`. It lives on the event loop."""

    def __init__(
        self, layers: MoELayers, experts: AnyExperts, thread: DeviceThread, max_rows: int
    ) -> None:
        self._layers = layers
        self._experts = experts
        self.thread = thread
        self._max_rows = max_rows
        self._waiting: deque[_Part] = deque()
        self._task: asyncio.Task[None] | None = None

    async def forward(self, layer: int, *arrays: Rows) -> LayerOutput:
        """See `MoELayers.forward`. A large request goes in parts, so that others get a turn."""
        outputs = []
        for start in range(0, len(arrays[0]), self._max_rows):
            rows = [array[start : start + self._max_rows] for array in arrays]
            part = _Part(layer, rows, asyncio.Future())
            self._waiting.append(part)
            if not self._task or self._task.done():
                self._task = asyncio.create_task(self._run())
            outputs.append(await part.result)
            if not np.isfinite(outputs[-1].output).all():
                raise InvalidRequest("The layer's output is not finite: its input is too large.")
        return LayerOutput(
            output=np.concatenate([each.output for each in outputs]),
            experts=np.concatenate([each.experts for each in outputs]),
            weights=np.concatenate([each.weights for each in outputs]),
        )

    async def _run(self) -> None:
        while batch := self._next_batch():
            try:
                outputs = await asyncio.wrap_future(self.thread.call(partial(self._execute, batch)))
                for part, output in zip(batch, outputs, strict=True):
                    if not part.result.cancelled():
                        part.result.set_result(output)
            except MoerayError as error:
                for part in batch:
                    if not part.result.cancelled():
                        part.result.set_exception(error)

    def _next_batch(self) -> list[_Part]:
        """The oldest part, and any others that can join it and fit."""
        wanted = [part for part in self._waiting if not part.result.cancelled()]
        self._waiting.clear()
        batch, room = [], self._max_rows
        for part in wanted:
            if part.can_join(wanted[0]) and part.num_rows <= room:
                batch.append(part)
                room -= part.num_rows
            else:
                self._waiting.append(part)
        return batch

    def _execute(self, batch: list[_Part]) -> list[LayerOutput]:
        arrays = map(np.concatenate, zip(*(part.arrays for part in batch), strict=True))
        whole = self._layers.forward(self._experts, batch[0].layer, *arrays)
        outputs, start = [], 0
        for part in batch:
            rows = slice(start, start + part.num_rows)
            own = whole.output[rows].copy(), whole.experts[rows].copy(), whole.weights[rows].copy()
            outputs.append(LayerOutput(*own))
            start = rows.stop
        return outputs
