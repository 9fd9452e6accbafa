"""Reads a checkpoint's config.json into a `ModelSpec`, or refuses it by name."""

import copy
import json
from pathlib import Path
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from transformers import AutoConfig

from moeray.checkpoint import saved_layer
from moeray.checkpoint.families import FAMILIES
from moeray.checkpoint.files import LAYER_TYPE, QUANTISATION_FILES, read_json, read_json_if_any
from moeray.checkpoint.rope import merge_rope_scaling
from moeray.errors import StartupError
from moeray.model.spec import ModelSpec, SavedLayerSpec
from moeray.quant.formats import PLAIN, Format
from moeray.quant.published import PUBLISHED_FORMATS

_OTHER_QUANTISATION_KEYS = "quantization", "compression_config"  # MLX's, and compressed-tensors'


def read_spec(folder: Path) -> ModelSpec | SavedLayerSpec:
    """Describes the model whose config.json is in `folder`."""
    settings = read_json(folder / "config.json")
    if (family := settings.get("model_type")) == LAYER_TYPE:
        _, layer_spec = saved_layer.read_config(folder)
        return layer_spec
    if not isinstance(family, str) or family not in FAMILIES:
        has_experts = "expert" in json.dumps(settings)
        problem = "is not supported" if has_experts else "is dense: it has no experts to serve"
        raise StartupError(
            f"The model, of type {family!r}, {problem}. Supported types: {', '.join(FAMILIES)}."
        )
    try:
        format = _read_format(settings.pop("quantization_config", None) or {})
        _refuse_other_quantisation(folder, settings)
        settings = merge_rope_scaling(settings)
        spec = _describe(settings)
        for own, twin in FAMILIES[family].twin_keys.items():
            if own not in settings or twin not in settings:
                continue
            without = {key: value for key, value in settings.items() if key != own}
            if _describe(without) != spec:
                raise ValueError(f"{own} and {twin} disagree")
        return spec.with_format(format)
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        StrictDataclassError,
        TypeError,
        ValueError,
    ) as error:
        raise StartupError(f"{folder / 'config.json'} is not valid: {error}") from None


def read_end_tokens(folder: Path) -> frozenset[int]:
    """Reads the ids of the tokens that end an answer (`eos_token_id`)."""
    tokens: set[int] = set()
    for path in folder / "config.json", folder / "generation_config.json":
        ids = read_json_if_any(path).get("eos_token_id")
        if ids is None:
            continue
        listed = ids if isinstance(ids, list) else [ids]
        if not all(type(token) is int for token in listed):
            raise StartupError(f"{path} is not valid: eos_token_id, {ids!r}, must be token ids.")
        tokens.update(listed)
    return frozenset(tokens)


def _describe(settings: dict[str, Any]) -> ModelSpec:
    config = AutoConfig.for_model(**copy.deepcopy(settings))
    return FAMILIES[settings["model_type"]].describe(config)


def _refuse_other_quantisation(folder: Path, settings: dict[str, Any]) -> None:
    """Refuses a model that was quantised in a way that quantization_config does not show.

    Some quantisers write no quantization_config, and say what they did elsewhere.
    """
    claims = {f"config.json's {key}": settings.get(key) for key in _OTHER_QUANTISATION_KEYS}
    claims |= {name: read_json_if_any(folder / name) for name in QUANTISATION_FILES}
    for place, claim in claims.items():
        if not claim:
            continue
        details = claim.get("quantization", claim)  # ModelOpt nests them
        named = (details.get(key) for key in ("quant_algo", "kv_cache_quant_algo", "quant_method"))
        method = next(filter(None, named), None)
        if method or "quant_algo" not in details:  # ModelOpt writes null for plain weights
            quantised = f"quantised to {method}" if method else "quantised"
            raise StartupError(
                f"The model is {quantised}, as {place} says, in "
                f"a way that is not supported. Supported methods: {', '.join(PUBLISHED_FORMATS)}, "
                "in config.json's quantization_config."
            )


def _read_format(quantisation: dict[str, Any]) -> Format:
    if not quantisation:
        return PLAIN
    method: Any = quantisation.get("quant_method")
    if method not in PUBLISHED_FORMATS:
        raise StartupError(
            f"The model's quantization_config has the quant_method {method!r}, which is not "
            f"supported. Supported methods: {', '.join(PUBLISHED_FORMATS)}."
        )
    format = PUBLISHED_FORMATS[method]
    if unsupported := format.unsupported_settings(quantisation):
        key, value = next(iter(unsupported.items()))
        raise StartupError(f"The model's quantization_config.{key}, {value!r}, is not supported.")
    return format
