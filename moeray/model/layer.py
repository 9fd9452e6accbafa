"""One layer of the decoder."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from moeray.checkpoint.layout import MLATensors, read_layer, read_mlp
from moeray.checkpoint.tensors import Checkpoint
from moeray.experts.interface import AnyExperts
from moeray.kernels.interface import AnyBackend
from moeray.model.activations import Activations
from moeray.model.attention import Attention
from moeray.model.mla import MLAAttention
from moeray.model.mlp import MLP
from moeray.model.moe import MoEBlock
from moeray.model.norm import RMSNorm
from moeray.model.paged_attention import DevicePageTable, PagedAttention
from moeray.model.spec import ModelSpec


@dataclass(slots=True)
class MicroBatch:
    """A run of a batch's rows on its way through the layers. Most often it is the whole batch."""

    activations: Activations
    page_tables: Mapping[int | None, DevicePageTable]  # for the layers of each window
    shape: Hashable | None  # the same for micro-batches that can replay each other's kernel calls
    pending_combine: Callable[[], None] | None = None

    def wait_for_experts(self) -> None:
        """Complete its latest layer."""
        if combine := self.pending_combine:
            self.pending_combine = None
            combine()


class DecoderLayer:
    """Attention, then a MoE block or a dense MLP, each after its norm."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        spec: ModelSpec,
        number: int,
        cos_sin: Tensor,
        pages: int,
        backend: AnyBackend,
    ) -> None:
        tensors = read_layer(checkpoint, spec, number)
        attn = PagedAttention(spec.layers[number], tensors.self_attn.sinks, cos_sin, pages, backend)
        self.window = attn.spec.window
        self.kv_cache = attn.kv_cache
        self._number = number
        self._backend = backend

        self.input_layernorm = RMSNorm(tensors.input_layernorm, spec, backend)
        self.self_attn: Attention | MLAAttention
        if isinstance(tensors.self_attn, MLATensors):
            self.self_attn = MLAAttention(tensors.self_attn, attn, backend)
        else:
            self.self_attn = Attention(tensors.self_attn, attn, spec.norm_epsilon, backend)

        self.post_attention_layernorm = RMSNorm(tensors.post_attention_layernorm, spec, backend)
        self.mlp: MoEBlock | MLP
        if number in spec.moe_layers:
            self.mlp = MoEBlock(checkpoint, spec, number, backend)
        else:
            self.mlp = MLP(read_mlp(checkpoint, spec, number), spec.experts.activation, backend)

    def forward(self, rows: MicroBatch, experts: AnyExperts) -> None:
        """It returns while the rows are with the experts, so that other rows can attend then."""
        x, mlp = rows.activations, self.mlp

        def until_dispatch() -> None:  # none of it waits for the device, so it can be captured
            self.input_layernorm.forward(x)
            self.self_attn.forward(x, rows.page_tables[self.window])
            self.post_attention_layernorm.forward(x)
            if isinstance(mlp, MoEBlock):
                mlp.route(x)
            else:
                mlp.forward(x, x.output)

        rows.wait_for_experts()
        key = None if rows.shape is None else (self._number, rows.shape)
        self._backend.run_captured(key, until_dispatch)
        if isinstance(mlp, MoEBlock):
            dispatched = mlp.dispatch(x, experts)
            rows.pending_combine = partial(mlp.combine, x, experts, dispatched)
