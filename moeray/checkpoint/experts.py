"""Finds one routed expert in a checkpoint. The names that are present say how it is laid out."""

from dataclasses import replace

from moeray.checkpoint.projections import Scope
from moeray.checkpoint.saved_layer import read_saved_expert
from moeray.checkpoint.tensors import Checkpoint
from moeray.errors import StartupError
from moeray.model.spec import ExpertSpec, MoESpec, SavedLayerSpec
from moeray.quant.formats import ExpertWeights, Weight
from moeray.quant.mxfp4 import MXFP4


def mlp_scope(layer: Scope) -> Scope:
    """Finds a layer's MoE block or dense MLP, which older families call block_sparse_moe."""
    older = "block_sparse_moe.gate.weight", "block_sparse_moe.router.layer.weight"
    return layer / ("block_sparse_moe" if any(name in layer for name in older) else "mlp")


def read_expert(checkpoint: Checkpoint, spec: MoESpec, layer: int, expert: int) -> ExpertWeights:
    """Reads one routed expert as it is stored. `layer` counts the layers that have experts."""
    if isinstance(spec, SavedLayerSpec):
        return read_saved_expert(Scope(checkpoint, "experts."), spec.experts, expert)
    block = mlp_scope(Scope(checkpoint, f"model.layers.{spec.moe_layers[layer]}."))
    if "input_linear.weight" in block:
        weights = _stacked(
            block, spec.experts, expert, "input_linear.weight", "output_linear.weight"
        )
    elif "experts.gate_up_proj_bias" in block:
        weights = _interleaved(block / "experts", spec.experts, expert)
    elif "experts.gate_up_proj" in block:
        weights = _stacked(block / "experts", spec.experts, expert, "gate_up_proj", "down_proj")
    else:
        weights = (block / f"experts.{expert}").mlp(spec.hidden, spec.experts.width)
    stored = spec.experts.format.in_checkpoint
    for weight in weights.projections:
        if weight.format is not stored:
            raise StartupError(
                f"Expert {expert} of {block.prefix[:-1]} is stored as {weight.format}, but "
                f"config.json implies {stored} for every expert."
            )
        if (weight.bias is not None) != spec.experts.bias:
            raise StartupError(f"The biases in {block.prefix}experts do not fit the model's type.")
    return weights


def _stacked(block: Scope, spec: ExpertSpec, expert: int, *names: str) -> ExpertWeights:
    """Reads from two tensors for a layer, with gate rows before up rows, as Granite has."""
    gate_up = block.read(names[0], spec.count, 2 * spec.width, spec.hidden, expert=expert)
    down = block.read(names[1], spec.count, spec.hidden, spec.width, expert=expert)
    return ExpertWeights(*map(Weight, (*gate_up.chunk(2), down)))


def _interleaved(experts: Scope, spec: ExpertSpec, expert: int) -> ExpertWeights:
    """Reads gpt-oss's stacks, in which gate and up rows alternate and floats are transposed."""

    def read(name: str, outputs: int, inputs: int, rows: slice) -> Weight:
        bias = experts.read(f"{name}_bias", spec.count, outputs, expert=expert)[rows]
        if MXFP4.is_stacked(experts, name):
            weight = MXFP4.read_stacked(experts, name, (spec.count, outputs, inputs), expert, rows)
            return replace(weight, bias=bias)
        transposed = experts.read(name, spec.count, inputs, outputs, expert=expert)
        return Weight(transposed.T[rows], bias=bias)

    return ExpertWeights(
        read("gate_up_proj", 2 * spec.width, spec.hidden, slice(0, None, 2)),
        read("gate_up_proj", 2 * spec.width, spec.hidden, slice(1, None, 2)),
        read("down_proj", spec.hidden, spec.width, slice(None)),
    )
