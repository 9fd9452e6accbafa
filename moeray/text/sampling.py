"""Makes a request's samplers, from its options and the model's defaults."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from moeray.checkpoint.files import read_json_if_any
from moeray.engine.sampling.constraint import Constraint
from moeray.engine.sampling.penalties import Penalties
from moeray.engine.sampling.sampler import Sampler
from moeray.errors import StartupError
from moeray.text.request import NEUTRAL_SAMPLING, GenerationRequest, SamplingParams
from moeray.validation import describe


def read_sampling_defaults(folder: Path) -> dict[str, Any]:
    """The options that the checkpoint's generation_config.json sets."""
    path = folder / "generation_config.json"
    config = read_json_if_any(path)
    try:
        params = SamplingParams.model_validate({n: config.get(n) for n in NEUTRAL_SAMPLING})
    except ValidationError as error:
        raise StartupError(f"{path} is not valid: {describe(error)}") from None
    return _given(params)


def with_defaults(request: GenerationRequest, model_defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The options that a model can set: the request's, or else the model's, or else neutral."""
    fallback = NEUTRAL_SAMPLING | {"temperature": request.default_temperature}
    return {**fallback, **model_defaults, **_given(request)}


def new_sampler(
    request: GenerationRequest,
    options: Mapping[str, Any],
    prompt: Sequence[int],
    vocab_size: int,
    stream: int,
    constraint: Constraint | None,
) -> Sampler:
    """`options` come from `with_defaults`, and `stream` is the answer's number for its prompt."""
    for_drawing = dict(options)
    repetition = for_drawing.pop("repetition_penalty")
    presence, frequency = request.presence_penalty, request.frequency_penalty
    penalties = None
    if request.logit_bias or repetition != 1 or presence or frequency:
        penalties = Penalties(
            vocab_size, prompt, request.logit_bias, repetition, presence, frequency
        )
    return Sampler(
        **for_drawing, seed=request.seed, stream=stream, penalties=penalties, constraint=constraint
    )


def _given(params: SamplingParams) -> dict[str, Any]:
    return params.model_dump(include=set(NEUTRAL_SAMPLING), exclude_none=True)
