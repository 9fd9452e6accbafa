"""Loads a router's part of the model, and warms it up."""

import logging
from dataclasses import dataclass

from moeray.checkpoint.pinned import CheckpointChanged, PinnedCheckpoint
from moeray.checkpoint.tensors import ServedCheckpoint
from moeray.experts.identity import IdentityExperts
from moeray.kernels.interface import AnyBackend
from moeray.model.decoder import Decoder
from moeray.model.moe_layers import MoELayers
from moeray.model.spec import ModelSpec
from moeray.text.input_processor import InputProcessor
from router_service.planning.plan import Plan

logger = logging.getLogger(__name__)

_LOADED_BEFORE = "a router has loaded"


@dataclass(frozen=True)
class LanguageModel:
    """What a router needs in order to generate."""

    decoder: Decoder
    input_processor: InputProcessor


def load_model(
    plan: Plan, backend: AnyBackend, pinned: PinnedCheckpoint
) -> LanguageModel | MoELayers | CheckpointChanged:
    """A language model, or a saved layer.

    If a sole router restarts and the served files are gone, nobody else could tell its clients why.
    So that error is returned, and the router starts without a model.
    """
    try:
        model = _load(plan, backend, pinned)
    except CheckpointChanged as error:
        if plan.pool.routers > 1 or not pinned.findings.get(_LOADED_BEFORE):
            raise
        logger.error("The router refuses all requests. %s", error)
        return error
    pinned.findings[_LOADED_BEFORE] = "yes"
    return model


def _load(plan: Plan, backend: AnyBackend, pinned: PinnedCheckpoint) -> LanguageModel | MoELayers:
    spec, max_rows = plan.model.spec, plan.model.step_tokens
    pinned.require()
    checkpoint = ServedCheckpoint(pinned)
    warm_up_experts = IdentityExperts(backend, spec.experts.count)
    if not isinstance(spec, ModelSpec):
        layers = MoELayers.load(checkpoint, spec, max_rows, backend)
        checkpoint.confirm()
        layers.warm_up(warm_up_experts, backend, max_rows)
        return layers
    assert plan.cache, "a plan for a decoder has one"
    decoder = Decoder(checkpoint, spec, plan.cache, max_rows, backend)
    checkpoint.confirm()
    decoder.warm_up(warm_up_experts)
    with pinned.metadata_folder() as folder:
        return LanguageModel(decoder, InputProcessor(folder, spec, plan.max_model_len))
