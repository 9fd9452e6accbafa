"""The results of requests, as the engine builds them and as the clients return them."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, slots=True)
class TokenLogprob:
    """A token's probability under the model, before penalties, a format and sampling."""

    token_id: int
    text: str
    logprob: float | None  # the first token of a prompt has none
    top: Sequence["TokenLogprob"] = ()  # the likeliest tokens at this position, best first


@dataclass(frozen=True)
class ToolCall:
    """A call of a tool, as the model made it."""

    id: str
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True, eq=False)
class Generation:
    """An answer, or a delta: what one message of a stream adds to an answer."""

    text: str
    token_ids: list[int]
    prompt_tokens: int
    finish_reason: FinishReason | None = None
    logprobs: list[TokenLogprob] = field(default_factory=list)
    prompt_logprobs: list[TokenLogprob] = field(default_factory=list)
    # [tokens, MoE layers, top_k], for the prompt and every generated token but the last
    routed_experts: NDArray[np.int32] | None = None
    reasoning: str = ""
    tool_calls: list[ToolCall] = field(default_factory=list)
    cached_tokens: int = 0  # of the prompt's, those that the prefix cache had
    index: int = 0  # among a request's answers: the `n` to its first prompt, then those to the next

    @property
    def message(self) -> dict[str, Any]:
        """This answer as a turn, for the next request of a chat."""
        calls = [asdict(call) for call in self.tool_calls]
        return {
            "role": "assistant",
            "content": self.text,
            "reasoning": self.reasoning,
            "tool_calls": calls,
        }

    @classmethod
    def join_each(cls, deltas: Sequence["Generation"]) -> list["Generation"]:
        """Join a stream's deltas into one answer for each `index`, in order."""
        by_index: dict[int, list[Generation]] = {}
        for delta in deltas:
            by_index.setdefault(delta.index, []).append(delta)
        return [cls.join(by_index[index]) for index in sorted(by_index)]

    @classmethod
    def join(cls, deltas: Sequence["Generation"]) -> "Generation":
        """Join the deltas of one answer into the whole answer."""
        routed = [delta.routed_experts for delta in deltas if delta.routed_experts is not None]
        return cls(
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            prompt_tokens=deltas[0].prompt_tokens,
            finish_reason=deltas[-1].finish_reason,
            logprobs=[logprob for delta in deltas for logprob in delta.logprobs],
            prompt_logprobs=deltas[0].prompt_logprobs,
            routed_experts=np.concatenate(routed) if routed else None,
            reasoning="".join(delta.reasoning for delta in deltas),
            tool_calls=deltas[-1].tool_calls,
            cached_tokens=deltas[0].cached_tokens,
            index=deltas[0].index,
        )


@dataclass(frozen=True, eq=False)
class LayerOutput:
    """The output of one MoE layer, with the routing that made it."""

    output: NDArray[np.float32]  # [rows, hidden]
    experts: NDArray[np.int32]  # [rows, top_k], best first
    weights: NDArray[np.float32]  # [rows, top_k]


@dataclass(frozen=True)
class ActorStatus:
    """One expert actor. protos/moeray/v1/admin.proto describes the fields."""

    id: int
    pid: int
    node: str
    device: str
    state: str
    link: str
    experts: int
    rows: int
    busy_seconds: float


@dataclass(frozen=True)
class RouterStatus:
    """One router. protos/moeray/v1/admin.proto describes the fields."""

    pid: int
    node: str
    requests_running: int
    requests_waiting: int
    kv_cache_usage: float


@dataclass(frozen=True)
class Status:
    """The state of a server. protos/moeray/v1/admin.proto describes the fields."""

    model: str
    layers: int
    layer_numbers: list[int]
    experts: int
    hidden_size: int
    dtype: str
    quantize: str
    kernels: str
    router_kernels: str
    same_bits: bool
    max_model_len: int
    healthy: bool
    problem: str
    requests_running: int
    requests_waiting: int
    kv_cache_usage: float
    routers: list[RouterStatus]
    actors: list[ActorStatus]
    wanted_actors: int
    fewest_replicas: int
    survives_actor_loss: bool
    survives_node_loss: bool
    imbalance: float
    placement_version: int
    moves: int
    rebalances: int
    restarts: int


@dataclass(frozen=True, eq=False)
class Load:
    """The tokens that the routers have counted since they started."""

    expert_tokens: NDArray[np.int64]  # [MoE layers, experts]
    prompt_tokens: int
    generation_tokens: int


@dataclass(frozen=True)
class Rebalance:
    """What a rebalance did, or would do. Imbalance is the busiest actor's time over the ideal."""

    imbalance_before: float
    imbalance_after: float
    moves: int  # experts to load
