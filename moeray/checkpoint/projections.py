"""Reads one projection, in whichever format it is stored."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from moeray.checkpoint.tensors import FLOATS, Checkpoint
from moeray.errors import StartupError
from moeray.model.spec import FP8_BLOCK, AttentionSpec
from moeray.quant.formats import ExpertWeights, Weight

_E4M3 = (torch.float8_e4m3fn,)
_MIMO_WIDTHS = 192, 128


@dataclass(frozen=True)
class Scope:
    """The tensors whose names start alike."""

    checkpoint: Checkpoint
    prefix: str

    def __contains__(self, name: str) -> bool:
        return self.prefix + name in self.checkpoint

    def __truediv__(self, name: str) -> "Scope":
        return Scope(self.checkpoint, f"{self.prefix}{name}.")

    def first_of(self, *names: str, suffix: str = "") -> str:
        """The one that is present. If none is, reading the first says so."""
        return next((name for name in names if name + suffix in self), names[0])

    def read(
        self,
        name: str,
        *shape: int,
        types: tuple[torch.dtype, ...] = FLOATS,
        expert: int | None = None,
    ) -> Tensor:
        return self.checkpoint.read(self.prefix + name, *shape, types=types, expert=expert)

    def projection(
        self, name: str, outputs: int, inputs: int, bias: bool = False, scale_rows: int = 0
    ) -> Weight:
        offsets = self.read(f"{name}.bias", outputs) if bias else None
        if f"{name}.weight_scale_inv" not in self:
            return Weight(self.read(f"{name}.weight", outputs, inputs), bias=offsets)
        scales = scale_rows or _blocks(outputs), _blocks(inputs)
        return Weight(
            self.read(f"{name}.weight", outputs, inputs, types=_E4M3),
            self.read(f"{name}.weight_scale_inv", *scales),
            offsets,
        )

    def mlp(self, hidden: int, width: int) -> ExpertWeights:
        names = ("w1", "w3", "w2") if "w1.weight" in self else ("gate_proj", "up_proj", "down_proj")
        shapes = (width, hidden), (width, hidden), (hidden, width)
        return ExpertWeights(*(self.projection(n, *s) for n, s in zip(names, shapes, strict=True)))

    def keys_and_values(self, spec: AttentionSpec, hidden: int) -> tuple[Weight, Weight]:
        heads, widths = spec.kv_heads, (spec.head_dim, spec.v_head_dim)
        key_scales = "k_proj.weight_scale_inv"
        fused = (
            widths == _MIMO_WIDTHS
            and key_scales in self
            and self.checkpoint.shape(self.prefix + key_scales)[:1] != (_blocks(heads * widths[0]),)
        )
        keys = self.projection("k_proj", heads * widths[0], hidden, spec.bias, fused * 2 * heads)
        values = self.projection("v_proj", heads * widths[1], hidden, spec.bias)
        return _unfuse_scales(keys, values, heads) if fused else (keys, values)


def _blocks(size: int) -> int:
    return -(-size // FP8_BLOCK)


def _unfuse_scales(keys: Weight, values: Weight, heads: int) -> tuple[Weight, Weight]:
    """Give each row its own scales, in a layer of MiMo-V2-Flash that has too many for its keys.

    There each head's key and value rows were quantised end to end, in three blocks. The keys got
    the first two scales, though the second also covers half of the value rows.
    """
    assert keys.scales is not None
    if values.scales is None:
        raise StartupError("The checkpoint's k_proj is quantised with its v_proj, which is not.")
    blocks = torch.cat(
        [scales.unflatten(0, (heads, -1)) for scales in (keys.scales, values.scales)], 1
    )
    rows = blocks.repeat_interleave(FP8_BLOCK, 1)[:, : sum(_MIMO_WIDTHS)].split(_MIMO_WIDTHS, 1)
    return replace(keys, scales=rows[0].flatten(0, 1)), replace(
        values, scales=rows[1].flatten(0, 1)
    )
