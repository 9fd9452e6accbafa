"""Reads one projection, in whichever format it is stored."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeray.checkpoint.tensors import FLOATS, Checkpoint
from moeray.errors import StartupError
from moeray.model.spec import AttentionSpec
from moeray.quant.formats import PLAIN, ExpertWeights, Format, Weight
from moeray.quant.fp8 import FP8, FP8_BLOCK, fp8_blocks
from moeray.quant.published import PUBLISHED_FORMATS

_MIMO_WIDTHS = 192, 128  # of a key head and a value head


@dataclass(frozen=True)
class Scope:
    """The tensors of a checkpoint whose names start with `prefix`. `scope / "mlp"` narrows it."""

    checkpoint: Checkpoint
    prefix: str

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def __truediv__(self, name: str) -> "Scope":
        return Scope(self.checkpoint, f"{self.prefix}{name}.")

    def first_of(self, *names: str, suffix: str = "") -> str:
        """Picks the name that is present, or else the first, so that reading it reports that."""
        return next((name for name in names if name + suffix in self), names[0])

    def read(
        self,
        name: str,
        *shape: int,
        types: tuple[torch.dtype, ...] = FLOATS,
        expert: int | None = None,
    ) -> Tensor:
        return self.checkpoint.read(self.prefix + name, *shape, types=types, expert=expert)

    def projection(self, name: str, outputs: int, inputs: int, bias: bool = False) -> Weight:
        weight = self._format_of(name).read(self, name, outputs, inputs)
        return self._with_bias(weight, name) if bias else weight

    def mlp(self, hidden: int, width: int) -> ExpertWeights:
        gate, up, down = "gate_proj", "up_proj", "down_proj"
        if "w1.weight" in self:
            gate, up, down = "w1", "w3", "w2"
        return ExpertWeights(
            self.projection(gate, width, hidden),
            self.projection(up, width, hidden),
            self.projection(down, hidden, width),
        )

    def keys_and_values(self, spec: AttentionSpec, hidden: int) -> tuple[Weight, Weight]:
        heads, key_rows = spec.kv_heads, spec.kv_heads * spec.head_dim
        if fused := self._has_fused_scales(spec):
            keys = FP8.read(self, "k_proj", key_rows, hidden, scale_rows=2 * heads)
        else:
            keys = self.projection("k_proj", key_rows, hidden)
        if spec.bias:
            keys = self._with_bias(keys, "k_proj")
        values = self.projection("v_proj", heads * spec.v_head_dim, hidden, spec.bias)
        return _unfuse_scales(keys, values, heads) if fused else (keys, values)

    def _format_of(self, name: str) -> Format:
        for format in PUBLISHED_FORMATS.values():
            if format.is_stored(self, name):
                return format
        return PLAIN

    def _with_bias(self, weight: Weight, name: str) -> Weight:
        return replace(weight, bias=self.read(f"{name}.bias", len(weight.values)))

    def _has_fused_scales(self, spec: AttentionSpec) -> bool:
        """Whether this is one of the layers that `_unfuse_scales` is for."""
        if (spec.head_dim, spec.v_head_dim) != _MIMO_WIDTHS or not FP8.is_stored(self, "k_proj"):
            return False
        shape = self.checkpoint.shape(f"{self.prefix}k_proj.weight_scale_inv")
        return shape[:1] != (fp8_blocks(spec.kv_heads * spec.head_dim),)


def _unfuse_scales(keys: Weight, values: Weight, heads: int) -> tuple[Weight, Weight]:
    """Gives each row its own scales, in a layer of MiMo-V2-Flash that has too many for its keys.

    There each head's key and value rows were quantised end to end, in three blocks. The keys got
    the first two scales, though the second also covers half of the value rows.
    """
    assert keys.scales is not None
    if values.scales is None:
        raise StartupError("The checkpoint's k_proj is quantised with its v_proj, which is not.")
    blocks = torch.cat(
        [scales.unflatten(0, (heads, -1)) for scales in (keys.scales, values.scales)], 1
    )
    by_row = blocks.repeat_interleave(FP8_BLOCK, 1)[:, : sum(_MIMO_WIDTHS)]
    key_scales, value_scales = (part.flatten(0, 1) for part in by_row.split(_MIMO_WIDTHS, 1))
    return replace(keys, scales=key_scales), replace(values, scales=value_scales)
