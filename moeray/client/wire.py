"""Translates results to and from their protobuf messages."""

import math
from collections.abc import Iterable
from dataclasses import asdict, fields
from typing import Any

import numpy as np
from google.protobuf.message import Message
from numpy.typing import NDArray

from moeray.errors import InvalidRequest
from moeray.results import (
    ActorStatus,
    FinishReason,
    Generation,
    LayerOutput,
    Load,
    Rebalance,
    RouterStatus,
    Status,
    TokenLogprob,
    ToolCall,
)
from moeray.v1 import admin_pb2
from moeray.v1 import inference_pb2 as pb

_DTYPES: dict[int, np.dtype[Any]] = {
    pb.DATA_TYPE_FLOAT32: np.dtype("<f4"),
    pb.DATA_TYPE_INT32: np.dtype("<i4"),
}
_MAX_AXES = 8
_REASONS: dict[FinishReason | None, pb.FinishReason.ValueType] = {
    None: pb.FINISH_REASON_UNSPECIFIED,
    "stop": pb.FINISH_REASON_STOP,
    "length": pb.FINISH_REASON_LENGTH,
    "tool_calls": pb.FINISH_REASON_TOOL_CALLS,
}
_REASON_NAMES = {value: name for name, value in _REASONS.items()}


def encode_tensor(array: NDArray[np.float32] | NDArray[np.int32]) -> pb.Tensor:
    data_type = pb.DATA_TYPE_FLOAT32 if array.dtype.kind == "f" else pb.DATA_TYPE_INT32
    data = array.astype(_DTYPES[data_type], copy=False).tobytes()
    return pb.Tensor(data_type=data_type, shape=array.shape, data=data)


def decode_tensor(tensor: pb.Tensor) -> NDArray[Any]:
    """Returns a read-only view of the tensor's data, after checking its type and shape."""
    dtype = _DTYPES.get(tensor.data_type)
    if dtype is None:
        raise InvalidRequest("The tensor is missing, or has no known data_type.")
    if len(tensor.shape) > _MAX_AXES or not all(0 <= size < 2**31 for size in tensor.shape):
        raise InvalidRequest(f"A shape has at most {_MAX_AXES} sizes, each from 0 to 2^31 - 1.")
    shape = list(tensor.shape)
    data = tensor.data  # each access copies it
    size = math.prod(shape) * dtype.itemsize
    if size == 0:
        raise InvalidRequest(f"The tensor of shape {shape} is empty.")
    if size != len(data):
        raise InvalidRequest(f"A tensor of shape {shape} needs {size} bytes, not {len(data)}.")
    return np.frombuffer(data, dtype).reshape(shape)


def _encode_logprob(entry: TokenLogprob) -> pb.TokenLogprob:
    top = map(_encode_logprob, entry.top)
    return pb.TokenLogprob(token_id=entry.token_id, text=entry.text, logprob=entry.logprob, top=top)


def _decode_logprob(message: pb.TokenLogprob) -> TokenLogprob:
    logprob = message.logprob if message.HasField("logprob") else None
    top = tuple(map(_decode_logprob, message.top))
    return TokenLogprob(message.token_id, message.text, logprob, top)


def encode_generation(generation: Generation) -> pb.Generation:
    routed = generation.routed_experts
    return pb.Generation(
        text=generation.text,
        token_ids=generation.token_ids,
        prompt_tokens=generation.prompt_tokens,
        finish_reason=_REASONS[generation.finish_reason],
        logprobs=map(_encode_logprob, generation.logprobs),
        prompt_logprobs=map(_encode_logprob, generation.prompt_logprobs),
        routed_experts=None if routed is None else encode_tensor(routed),
        reasoning=generation.reasoning,
        tool_calls=[pb.ToolCall(**vars(call)) for call in generation.tool_calls],
        cached_tokens=generation.cached_tokens,
        index=generation.index,
    )


def decode_generation(message: pb.Generation) -> Generation:
    has_routing = message.HasField("routed_experts")
    return Generation(
        text=message.text,
        token_ids=list(message.token_ids),
        prompt_tokens=message.prompt_tokens,
        finish_reason=_REASON_NAMES[message.finish_reason],
        logprobs=list(map(_decode_logprob, message.logprobs)),
        prompt_logprobs=list(map(_decode_logprob, message.prompt_logprobs)),
        routed_experts=decode_tensor(message.routed_experts) if has_routing else None,
        reasoning=message.reasoning,
        tool_calls=[ToolCall(**_values_for(ToolCall, call)) for call in message.tool_calls],
        cached_tokens=message.cached_tokens,
        index=message.index,
    )


def encode_generations(answers: Iterable[Generation]) -> pb.GenerateResponse:
    encoded = map(encode_generation, answers)
    return pb.GenerateResponse(generation=next(encoded), more_generations=encoded)


def decode_generations(message: pb.GenerateResponse) -> list[Generation]:
    return list(map(decode_generation, [message.generation, *message.more_generations]))


def encode_layer_output(layer: LayerOutput) -> pb.ForwardResponse:
    return pb.ForwardResponse(
        output=encode_tensor(layer.output),
        experts=encode_tensor(layer.experts),
        weights=encode_tensor(layer.weights),
    )


def decode_layer_output(message: pb.ForwardResponse) -> LayerOutput:
    tensors = message.output, message.experts, message.weights
    return LayerOutput(*(decode_tensor(tensor).copy() for tensor in tensors))


def encode_status(status: Status) -> admin_pb2.GetStatusResponse:
    return admin_pb2.GetStatusResponse(**asdict(status))


def decode_status(message: admin_pb2.GetStatusResponse) -> Status:
    values = _values_for(Status, message)
    values["actors"] = [ActorStatus(**_values_for(ActorStatus, actor)) for actor in message.actors]
    values["routers"] = [RouterStatus(**_values_for(RouterStatus, r)) for r in message.routers]
    values["layer_numbers"] = list(message.layer_numbers)
    return Status(**values)


def encode_load(load: Load) -> admin_pb2.GetLoadResponse:
    layers = [admin_pb2.LayerLoad(expert_tokens=counts) for counts in load.expert_tokens.tolist()]
    return admin_pb2.GetLoadResponse(
        layers=layers, prompt_tokens=load.prompt_tokens, generation_tokens=load.generation_tokens
    )


def decode_load(message: admin_pb2.GetLoadResponse) -> Load:
    counts = np.array([list(layer.expert_tokens) for layer in message.layers], np.int64)
    return Load(counts, message.prompt_tokens, message.generation_tokens)


def decode_rebalance(message: admin_pb2.RebalanceResponse) -> Rebalance:
    return Rebalance(**_values_for(Rebalance, message))


def _values_for(result: type[Any], message: Message) -> dict[str, Any]:
    """Returns the message's value for each field of the dataclass `result`."""
    return {field.name: getattr(message, field.name) for field in fields(result)}
