"""Checks the tensors of a request for one layer."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from moeray.errors import InvalidRequest
from moeray.model.spec import MoESpec


def check_layer_request(
    spec: MoESpec, layer: int, hidden: NDArray[Any], *routing: NDArray[Any]
) -> None:
    last = spec.num_layers - 1
    if not 0 <= layer <= last:
        raise InvalidRequest(f"Layer {layer} is out of range: layers go from 0 to {last}.")
    if layer not in spec.moe_layers:
        raise InvalidRequest(f"Layer {layer} is dense: it has no experts.")
    _check("hidden_states", hidden, np.float32, None, spec.hidden)
    if routing:
        (experts, weights), count = routing, spec.experts.count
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
