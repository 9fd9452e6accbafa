"""Compiles, without a GPU, every kernel that real models launch.

It runs the real back end's warm-up, with launches that compile and do not run, and prints what
each kernel needs as JSON. Triton must not be in its interpreting mode.
"""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from moeray.kernels.devices import Device
from moeray.kernels.interface import SpanNorm
from moeray.kernels.triton.backend import Target, TritonBackend
from moeray.kernels.triton.interpreter import OPTIONS
from moeray.kernels.triton.tiles import HEIGHTS
from moeray.quant.formats import Weight
from moeray.quant.int8 import INT8
from tests.support.specs import published_spec


class Untouched(Device):
    """Memory that is never written takes none."""

    def copy(self, tensor, dtype=torch.float32):
        return self.empty(*tensor.shape, dtype=dtype)


def launch_all(backend, spec, rows):
    empty, hidden = backend.device.empty, spec.hidden
    x, table = empty(rows, hidden), empty(8, dtype=torch.int32)
    backend.add_rms_norm(x, x, 1.0, empty(hidden), 1e-5, x)
    backend.norm_spans(x, SpanNorm(table.view(4, 2), empty(hidden), 1e-5))
    for attention in dict.fromkeys(spec.layers):
        qkv, cache = empty(rows, attention.qkv_width), backend.new_kv_cache(attention, 1)
        bias = empty(attention.qkv_width) if attention.bias else None
        backend.linear(x, backend.pack(empty(attention.qkv_width, hidden), bias), qkv)
        backend.rope_and_cache(qkv, empty(1, 2, attention.rope.width // 2), table, cache)
        sinks = empty(attention.heads) if attention.sinks else None
        backend.attention(qkv, table, cache, sinks, empty(rows, attention.output_width))
    if len(spec.moe_layers) < len(spec.layers):
        dense = backend.pack_gated(*empty(2, 64, hidden))
        backend.linear(x, replace(dense, outputs=spec.dense_width), empty(rows, spec.dense_width))
    launch_experts(backend, spec, rows)


def launch_experts(backend, spec, rows):
    empty, hidden, experts = backend.device.empty, spec.hidden, spec.experts
    gate = Weight(empty(experts.count, hidden), bias=spec.gate.bias and empty(experts.count))
    tokens = -(-rows * experts.count // (2 * experts.top_k))  # so that groups need this tile
    x, weights = empty(tokens, hidden, dtype=backend.dtype), empty(tokens, experts.top_k)
    topk_ids = empty(tokens, experts.top_k, dtype=torch.int32)
    backend.gate(empty(tokens, hidden), backend.pack_gate(spec.gate, gate), topk_ids, weights)
    slot = empty(backend.expert_bytes(experts), dtype=torch.uint8)
    bank = backend.new_bank(experts, dict.fromkeys(range(experts.count), slot))
    backend.fused_moe(x, topk_ids, weights, bank, empty(tokens, hidden))


def describe(kernel, constants):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    ptx = kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "constants": {key: str(value) for key, value in constants.items()},
        "shared": kernel.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": int(re.search(r"STACK:(\d+)", usage)[1]),
        "multiplies": sorted({*re.findall(r"(wgmma|mma)\.\S*?\.m\d+n\d+(k\d+)", ptx)}),
        "streams": "cp.async" in ptx,
    }


def main(architecture, shared_bytes, dtype, *families):
    target, kernels = GPUTarget("cuda", int(architecture), 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(
            get_current_target=lambda: target,
            get_current_device=lambda: 0,
            get_current_stream=lambda device: 0,
        )
    )

    def compile_only(kernel, grid, *arguments, **constants):
        compiled = kernel.warmup(*arguments, grid=grid, **constants, **OPTIONS)
        if compiled.hash not in kernels:
            kernels[compiled.hash] = describe(compiled, constants)

    gpu = Target("", Untouched(), int(shared_bytes), compile_only)
    for family in families:
        for rows in HEIGHTS:
            if dtype == "int8":
                launch_experts(
                    TritonBackend(torch.bfloat16, gpu),
                    published_spec(family).with_format(INT8),
                    rows,
                )
            else:
                launch_all(TritonBackend(getattr(torch, dtype), gpu), published_spec(family), rows)
    print(json.dumps(list(kernels.values())))


if __name__ == "__main__":
    main(*sys.argv[1:])
