"""Turns a config's RoPE settings into frequencies."""

import copy
import math
from typing import Any

import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from moeray.errors import StartupError
from moeray.model.spec import RopeSpec

Config = Any  # a transformers config, whose attributes depend on the family

# The other kinds change their frequencies with the length of the batch.
_FIXED_KINDS = "linear", "llama3", "yarn"
_UNSCALED_KEYS = "rope_theta", "partial_rotary_factor"  # these hold under any kind


def merge_rope_scaling(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns `settings` with any `rope_scaling` merged into `rope_parameters`.

    Model cards tell users to add the first to a config. transformers then drops all of the second,
    and takes its own default for theta.
    """
    merged = dict(settings)
    scaling = merged.pop("rope_scaling", None) or {}
    parameters = merged.get("rope_parameters") or {}
    if layer_types := _layer_types(parameters) or _layer_types(scaling):
        merged["rope_parameters"] = {
            kind: _merge(_for_layers(parameters, kind), _for_layers(scaling, kind))
            for kind in layer_types
        }
    elif parameters or scaling:
        merged["rope_parameters"] = _merge(parameters, scaling)
    return merged


def plain_rope(theta: float, width: int) -> RopeSpec:
    exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
    return RopeSpec(tuple((1.0 / theta**exponents).tolist()))


def read_rope(config: Config, head_width: int) -> RopeSpec:
    parameters = config.rope_parameters
    if _layer_types(parameters):
        raise StartupError("The model's type takes no rope_parameters for each type of layer.")
    if (kind := parameters["rope_type"]) == "default":
        width = int(head_width * parameters.get("partial_rotary_factor", 1.0))
        return plain_rope(parameters["rope_theta"], width)
    if kind not in _FIXED_KINDS:
        raise StartupError(f"The model's rope_type, {kind!r}, is not supported.")
    config = copy.copy(config)
    config.head_dim = head_width  # Mixtral's is None, which transformers' scalings do not expect
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    return RopeSpec(tuple(frequencies.tolist()), amplitude)


def max_positions(config: Config) -> int:
    """The longest context, as YaRN stretches it.

    Some publishers tell users to add YaRN to a config, and to leave its length as it is.
    """
    parameters, stretched = config.rope_parameters, 0
    if parameters.get("rope_type") == "yarn":
        stretched = parameters["original_max_position_embeddings"] * (parameters["factor"] or 0)
    return int(max(config.max_position_embeddings, stretched))


def yarn_temperature(config: Config) -> float:
    """DeepSeek's factor on all attention scores, not only on their rotated part."""
    parameters = config.rope_parameters
    if parameters["rope_type"] == "default" or parameters["factor"] <= 1:
        return 1.0
    slope: float = parameters.get("mscale_all_dim") or 0
    return (0.1 * slope * math.log(parameters["factor"]) + 1) ** 2


def _layer_types(parameters: dict[str, Any]) -> list[str]:
    """The types of layer that have parameters of their own, if any do."""
    return [key for key, value in parameters.items() if isinstance(value, dict)]


def _for_layers(parameters: dict[str, Any], layer_type: str) -> dict[str, Any]:
    return parameters.get(layer_type, {}) if _layer_types(parameters) else parameters


def _merge(parameters: dict[str, Any], scaling: dict[str, Any]) -> dict[str, Any]:
    own, added = _kind(parameters), _kind(scaling)
    if own not in (None, "default") and added not in (None, own):  # its factors do not carry over
        parameters = {key: parameters[key] for key in _UNSCALED_KEYS if key in parameters}
    given = {key: value for key, value in scaling.items() if value is not None}
    merged = parameters | given | {"rope_type": added or own or "default"}
    merged.pop("type", None)
    if merged["rope_type"] == "default" and not added and given.get("factor", 1) != 1:
        raise ValueError("rope_scaling has a factor, but no rope_type")
    return merged


def _kind(parameters: dict[str, Any]) -> str | None:
    """Reads `rope_type`, or its older spelling `type`."""
    kinds = {parameters.get("rope_type"), parameters.get("type")} - {None}
    if len(kinds) > 1:
        raise ValueError("its RoPE settings have a rope_type and a type that disagree")
    return next(iter(kinds), None)
