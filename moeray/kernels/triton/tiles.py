"""Chooses the kernels' tiles from the shapes and the GPU. Nothing is tuned by timing."""

from functools import cache
from typing import Any

import torch
import triton.language as tl

from moeray.model.spec import ActivationKind, AttentionSpec
from moeray.quant.formats import Format
from moeray.quant.small_floats import Code

Constants = dict[str, Any]

HEIGHTS = 16, 64, 128
_A100_BYTES, _HOPPER_BYTES = 163 << 10, 227 << 10
_RESERVED_BYTES = 4096  # of shared memory, for reductions and scales


def next_power_of_2(size: int, least: int = 1) -> int:
    """Like Triton's own helper, which is too slow to call for every launch."""
    return max(1 << (size - 1).bit_length(), least)


def cdiv(total: int, size: int) -> int:
    """Ceiling division."""
    return -(-total // size)


def height_for(rows: int, groups: int) -> int:
    """The lowest tile that holds a somewhat large group, so that its weights are read once."""
    large = rows if groups == 1 else 1.5 * rows / groups
    return next((height for height in HEIGHTS if large <= height), HEIGHTS[-1])


@cache
def gemm_tile(
    height: int,
    inputs: int,
    activation: ActivationKind | None,
    format: Format,
    dtype: torch.dtype,
    shared_bytes: int,
) -> Constants:
    """Chooses the constants of `grouped_gemm`.

    The depth depends on the type alone, so that no choice here changes an order of addition.
    """
    code, gated = format.code, activation == "swiglu"
    needs_registers = format.int8_inputs or (code and shared_bytes < _HOPPER_BYTES)
    if gated and needs_registers:  # the tallest tile would spill
        height = min(height, HEIGHTS[-2])
    dtype = torch.int8 if format.int8_inputs else dtype
    depth = 128 // dtype.itemsize
    roomy = height == HEIGHTS[-1] and dtype != torch.float32 and shared_bytes >= _A100_BYTES
    width = 128 if roomy else 64
    weight_bytes = code.bits / 8 if code else dtype.itemsize
    rows_bytes = height * (4 if height == HEIGHTS[0] else dtype.itemsize)
    matrices = 2 if gated else 1
    stage = depth * (matrices * width * weight_bytes + rows_bytes)
    stages = (shared_bytes - _RESERVED_BYTES) // stage
    return {
        "OPERAND": getattr(tl, str(dtype).removeprefix("torch.")),
        "ACTIVATION": activation,
        "HEIGHT": height,
        "WIDTH": width,
        "DEPTH": depth,
        "EVEN": inputs % depth == 0,
        **_decoding(code),
        "num_warps": width // 16,
        "num_stages": int(min(stages, 5 if height == HEIGHTS[0] else 4)),
    }


def _decoding(code: Code | None) -> Constants:
    """The constants with which `grouped_gemm` decodes small floats."""
    if code is None:
        return dict.fromkeys(["SCALES", "BLOCK", "GAP", "MASK", "FACTOR"])
    carrier = code.carrier(exponent_bits=5)
    return {
        "SCALES": code.scales,
        "BLOCK": code.block,
        "GAP": carrier.gap,
        "MASK": carrier.mask,
        "FACTOR": carrier.factor,
    }


def _head_shapes(spec: AttentionSpec) -> Constants:
    group = spec.heads // spec.kv_heads
    return {
        "GROUP": group,
        "KV_HEADS": spec.kv_heads,
        "KEY": spec.head_dim,
        "VALUE": spec.v_head_dim,
    }


def rope_tile(spec: AttentionSpec) -> Constants:
    return _head_shapes(spec) | {
        "HALF": spec.rope.width // 2,
        "GROUP_BLOCK": next_power_of_2(spec.heads // spec.kv_heads),
        "HEAD_BLOCK": next_power_of_2(max(spec.head_dim, spec.v_head_dim)),
        "ROPE_BLOCK": next_power_of_2(spec.rope.width),
    }


def attention_tile(spec: AttentionSpec, dtype: torch.dtype) -> Constants:
    back = spec.v_head_dim if spec.latent else 1 << (spec.head_dim.bit_length() - 1)
    row_bytes = max(spec.head_dim, spec.v_head_dim) * dtype.itemsize
    if row_bytes <= 256:
        queries, span = 64, 64
    elif row_bytes <= 512:
        queries, span = 64, 32
    else:
        queries, span = 16, 16
    return _head_shapes(spec) | {
        "FRONT": spec.head_dim - back,
        "FRONT_BLOCK": next_power_of_2(spec.head_dim - back, 16),
        "BACK_BLOCK": next_power_of_2(back, 16),
        "VALUE_BLOCK": next_power_of_2(spec.v_head_dim, 16),
        "QUERIES": queries,
        "STACK": min(spec.heads // spec.kv_heads, queries),
        "SPAN": span,
        "num_stages": 2,
    }
