"""A model's architecture as data. The one decoder runs whatever these describe."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal, Self

from moeray.quant.formats import PLAIN, Format
from moeray.quant.int8 import INT8

DType = Literal["bfloat16", "float32"]
Quantize = Literal["int8", "int8-experts"]
ActivationKind = Literal["swiglu", "relu", "gelu"]


@dataclass(frozen=True)
class RopeSpec:
    """Rotary embedding over the first `width` values of each query and key."""

    frequencies: tuple[float, ...]
    amplitude: float = 1.0

    @property
    def width(self) -> int:
        return 2 * len(self.frequencies)


@dataclass(frozen=True)
class MLASpec:
    """Multi-head latent attention (MLA), in which each head's key and value expand one latent.

    The expansions move to the queries and the outputs. That leaves attention with a single key
    head, of the rotated values and then the latent, and the latent is also its value.
    """

    q_lora_rank: int | None  # None if the queries come from one full-rank projection
    qk_nope_head_dim: int  # of a head's query, without its rotated values
    v_head_dim: int  # of a head's output
    interleaved: bool  # the checkpoint rotates neighbours, not halves
    epsilon: float = 1e-6


@dataclass(frozen=True)
class AttentionSpec:
    """The shape and the options of one layer's attention."""

    heads: int
    kv_heads: int
    head_dim: int
    v_head_dim: int
    scale: float
    rope: RopeSpec
    window: int | None = None  # how many positions a query sees, counting its own
    bias: bool = False
    output_bias: bool = False
    sinks: bool = False  # each head has one more logit, which enters only the denominator
    value_scale: float = 1.0
    qk_norm: Literal["head", "whole"] | None = None
    latent: MLASpec | None = None

    def __post_init__(self) -> None:
        if not 0 < self.kv_heads <= self.heads or self.heads % self.kv_heads:
            raise ValueError(f"{self.heads} heads cannot share {self.kv_heads} key heads")
        if not 0 < self.rope.width <= self.head_dim:
            raise ValueError(f"heads of width {self.head_dim} cannot be rotated in pairs")
        if self.window is not None and self.window < 1:
            raise ValueError(f"a window cannot have {self.window} positions")

    @property
    def stored_v_head_dim(self) -> int:
        """The width of a value head in the cache. MLA stores none."""
        return 0 if self.latent else self.v_head_dim

    @property
    def kv_width(self) -> int:
        """The values that one token adds to the cache."""
        return self.kv_heads * (self.head_dim + self.stored_v_head_dim)

    @property
    def qkv_width(self) -> int:
        return self.heads * self.head_dim + self.kv_width

    @property
    def output_width(self) -> int:
        return self.heads * self.v_head_dim

    def parameters(self, hidden: int) -> int:
        """The weights that the router holds for it, with MLA's expansions as it packs them."""
        if not (latent := self.latent):
            return (self.qkv_width + self.output_width) * hidden
        queries = self.heads * (latent.qk_nope_head_dim + self.rope.width)
        query = hidden * queries
        if latent.q_lora_rank:
            query = latent.q_lora_rank * (hidden + queries)
        output = self.heads * latent.v_head_dim * (self.v_head_dim + hidden)
        return query + (hidden + queries) * self.head_dim + output


@dataclass(frozen=True)
class GateSpec:
    """The rules by which a gate's logits become a token's experts and their weights."""

    scores: Literal["softmax", "sigmoid"] = "softmax"
    normalise: bool = True  # make the chosen scores sum to 1
    scale: float = 1.0
    bias: Literal["logits", "choice"] | None = None  # "choice" sways only the ranking of scores
    groups: int = 1  # experts come from the `top_groups` whose best two score highest
    top_groups: int = 1

    def can_choose(self, top_k: int, experts: int) -> bool:
        """Whether its groups divide `experts` evenly, and leave at least `top_k` to choose from."""
        if not 0 < self.top_groups <= self.groups or experts % self.groups:
            return False
        group_size = experts // self.groups
        if self.groups > 1 and group_size < 2:
            return False
        return self.top_groups * group_size >= top_k


@dataclass(frozen=True)
class Activation:
    """An expert's activation function.

    SwiGLU is `g * sigmoid(slope * g) * (u + offset)`, with g below `limit` and u within it.

    The other kinds have no gate matrix, and take u alone.
    """

    slope: float = 1.0
    limit: float = math.inf
    offset: float = 0.0
    kind: ActivationKind = "swiglu"

    @property
    def gated(self) -> bool:
        return self.kind == "swiglu"


@dataclass(frozen=True)
class ExpertSpec:
    """The shape, format and activation of a layer's routed experts."""

    count: int
    top_k: int
    hidden: int
    width: int
    format: Format = PLAIN
    bias: bool = False
    activation: Activation = Activation()

    def __post_init__(self) -> None:
        if not 0 < self.top_k <= self.count:
            raise ValueError(f"a token cannot go to {self.top_k} of {self.count} experts")
        multiple = self.format.inputs_multiple
        if self.hidden % multiple or self.width % multiple:
            name = self.format.name.upper()
            raise ValueError(f"{name} needs widths that are multiples of {multiple}")

    @property
    def parameters(self) -> int:
        """The weights of one expert."""
        return (self.up_rows + self.width) * self.hidden

    @property
    def up_rows(self) -> int:
        """The outputs of the up matrix, together with those of any gate matrix."""
        return 2 * self.width if self.activation.gated else self.width

    def size(self, itemsize: int) -> int:
        """The bytes of one expert, before a back end pads it."""
        outputs = self.up_rows + self.hidden
        bias_bytes = 4 * outputs if self.bias else 0
        # A format with a scale for each row is allowed `width` more of them than it needs.
        return self.format.size(self.parameters, outputs + self.width, itemsize) + bias_bytes


@dataclass(frozen=True, kw_only=True)
class MoESpec:
    """The MoE blocks of a model, which is all that the pool and `MoEBlock` need to know of it.

    The pool knows only the layers that have experts, and counts them from 0.
    """

    hidden: int
    moe_layers: tuple[int, ...]  # the numbers of the layers that have experts
    experts: ExpertSpec
    gate: GateSpec = GateSpec()
    shared_width: int = 0  # of the expert that every token goes to, which the router runs
    shared_gate: bool = False  # a sigmoid weighs that expert

    def __post_init__(self) -> None:
        if not self.moe_layers:
            raise ValueError("no layer has experts")
        if not self.gate.can_choose(self.experts.top_k, self.experts.count):
            raise ValueError(
                f"the gate cannot choose {self.gate.top_groups} of {self.gate.groups} groups of "
                "experts"
            )

    @property
    def num_layers(self) -> int:
        """How many layers there are, with experts or without."""
        return len(self.moe_layers)

    @property
    def grid(self) -> tuple[int, int]:
        """The shape of anything that has an entry for each routed expert."""
        return len(self.moe_layers), self.experts.count

    @property
    def usual_dtype(self) -> DType:
        """The dtype to compute in, unless the user names one."""
        return "bfloat16"

    @property
    def router_parameters(self) -> int:
        """The weights of the matrices that the router holds: here, gates and shared experts."""
        return len(self.moe_layers) * (self.experts.count + 3 * self.shared_width) * self.hidden

    def with_format(self, format: Format) -> Self:
        return replace(self, experts=replace(self.experts, format=format))


@dataclass(frozen=True, kw_only=True)
class ModelSpec(MoESpec):
    """A decoder whose layers are attention, then a MoE block or a dense MLP."""

    vocab_size: int
    max_positions: int
    layers: tuple[AttentionSpec, ...]
    norm_epsilon: float
    dense_width: int = 0
    tie_word_embeddings: bool = False
    embedding_scale: float = 1.0
    residual_scale: float = 1.0
    logit_divisor: float = 1.0

    @property
    def num_layers(self) -> int:
        return len(self.layers)

    @property
    def windows(self) -> tuple[int | None, ...]:
        """The distinct attention windows. Layers with the same window share their pages."""
        return tuple(dict.fromkeys(layer.window for layer in self.layers))

    @property
    def embedding_parameters(self) -> int:
        return self.vocab_size * self.hidden

    @property
    def router_parameters(self) -> int:
        """The router keeps an `lm_head` of its own, even if that is tied to the embedding."""
        dense_layers = len(self.layers) - len(self.moe_layers)
        mlps = dense_layers * 3 * self.dense_width * self.hidden
        attention = sum(layer.parameters(self.hidden) for layer in self.layers)
        return super().router_parameters + mlps + attention + 2 * self.embedding_parameters


@dataclass(frozen=True, kw_only=True)
class SavedLayerSpec(MoESpec):
    """What `moeray.nn.MoE` saves: one MoE block, with no decoder around it."""

    moe_layers: tuple[int, ...] = (0,)
    file: str  # each save has a name of its own, so that two cannot be mixed
    dtype: DType

    @property
    def usual_dtype(self) -> DType:
        return self.dtype


@dataclass(frozen=True)
class Precision:
    """The settings that, with the model and the kind of device, decide a result's bits."""

    dtype: DType = "bfloat16"
    portable: bool = False  # leave out instructions that round differently from other CPUs'
    quantize: Quantize | None = None

    @property
    def router_format(self) -> Format:
        """The format that the router's matrices are kept in."""
        return router_format(self.quantize)

    @property
    def expert_format(self) -> Format | None:
        """The format that the experts are quantised to, or None to keep the checkpoint's."""
        return INT8 if self.quantize else None

    @property
    def itemsize(self) -> int:
        return 2 if self.dtype == "bfloat16" else 4


@dataclass(frozen=True)
class CacheSize:
    """The size of the KV cache."""

    positions: int  # the longest sequence
    pages: Mapping[int | None, int]  # for the layers of each window


def router_format(quantize: Quantize | None) -> Format:
    """The format that `--quantize` gives the router's matrices."""
    return INT8 if quantize == "int8" else PLAIN
