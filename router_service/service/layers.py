"""What the router does for Forward and RunExperts, the requests for a single layer."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moeray.errors import InvalidRequest
from moeray.model.spec import MoESpec
from moeray.results import LayerOutput
from router_service.service.admission import Admission
from router_service.service.layer_batcher import LayerBatcher
from router_service.service.workers import WorkerThreads

_QUICK_VALUES = 1 << 18  # fewer are checked sooner than a thread could be woken for them


@dataclass(frozen=True)
class LayerService:
    """Admits and checks requests for one MoE layer. It lives on the event loop."""

    spec: MoESpec
    batcher: LayerBatcher
    admission: Admission
    workers: WorkerThreads

    async def forward(
        self, layer: int, hidden: NDArray[Any], *routing: NDArray[Any]
    ) -> LayerOutput:
        """Send `hidden` through the layer's gate and experts, or through the experts given."""
        with self.admission.admit(), self.admission.holding(hidden.nbytes):
            check = partial(_check_request, self.spec, layer, hidden, *routing)
            if hidden.size > _QUICK_VALUES:
                await self.workers.run(check)
            else:
                check()
            return await self.batcher.forward(layer, hidden, *routing)


def _check_request(spec: MoESpec, layer: int, hidden: NDArray[Any], *routing: NDArray[Any]) -> None:
    last = spec.num_layers - 1
    if not 0 <= layer <= last:
        raise InvalidRequest(f"Layer {layer} is out of range: layers go from 0 to {last}.")
    if layer not in spec.moe_layers:
        raise InvalidRequest(f"Layer {layer} is dense: it has no experts.")
    _check("hidden_states", hidden, np.float32, None, spec.hidden)
    if routing:
        experts, weights = routing
        count = spec.experts.count
        _check("experts", experts, np.int32, len(hidden), spec.experts.top_k)
        _check("weights", weights, np.float32, len(hidden), spec.experts.top_k)
        if len(wrong := experts[(experts < 0) | (experts >= count)]):
            raise InvalidRequest(f"There is no expert {wrong[0]}: they go from 0 to {count - 1}.")


def _check(name: str, array: NDArray[Any], dtype: DTypeLike, rows: int | None, width: int) -> None:
    if array.dtype != dtype:
        raise InvalidRequest(f"{name} must be {np.dtype(dtype)}, not {array.dtype}.")
    if array.ndim != 2 or array.shape != (rows or len(array), width):
        raise InvalidRequest(
            f"{name} must have the shape [{rows or 'rows'}, {width}], not {list(array.shape)}."
        )
    if not (finite := np.isfinite(array).all(axis=1)).all():
        raise InvalidRequest(f"Row {finite.argmin()} of {name} has NaN or infinity.")
