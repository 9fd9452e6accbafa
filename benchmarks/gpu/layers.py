"""One MoE layer, with its gate, against transformers' with `grouped_mm` experts."""

import statistics
import time
from dataclasses import replace
from functools import partial

import torch
import triton.testing
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from moeray.kernels.choose import gpu_backend
from moeray.model.spec import GateSpec, Precision
from moeray.quant.formats import PLAIN, ExpertWeights, Weight
from moeray.quant.fp8 import FP8
from tests.support.specs import published_spec

REAL = torch.cuda.is_available()
DEVICE = "cuda" if REAL else "cpu"
MODELS = {
    "Granite": "granitemoe",
    "Qwen3-30B": "qwen3_moe",
    "Mixtral": "mixtral",
    "MiMo": "mimo_v2_flash",
}
TOKENS = (1, 4, 16, 64, 256, 1024, 8192) if REAL else (1, 20)


def wall_seconds(call):
    """What a caller waits, launches included."""
    times = []
    for _ in range(21 if REAL else 1):
        start = time.perf_counter()
        call()
        if REAL:
            torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def device_seconds(call):
    """What the GPU spends, with a cold cache."""
    return triton.testing.do_bench(call, return_mode="median") / 1e3 if REAL else wall_seconds(call)


def limits():
    """Bytes a second in a copy, counting reads and writes, and operations in a large product."""
    size = 8192 if REAL else 64
    source, target = torch.empty(2, 16 * size * size, dtype=torch.uint8, device=DEVICE)
    square = torch.randn(size, size, dtype=torch.bfloat16, device=DEVICE)
    bandwidth = 2 * len(source) / device_seconds(lambda: target.copy_(source))
    return bandwidth, 2 * size**3 / device_seconds(lambda: square @ square)


def their_layer(spec):
    config = Qwen3MoeConfig(
        hidden_size=spec.hidden,
        moe_intermediate_size=spec.width,
        num_experts=spec.count,
        num_experts_per_tok=spec.top_k,
        norm_topk_prob=True,
        experts_implementation="grouped_mm",
    )
    with torch.device("meta"):
        block = Qwen3MoeSparseMoeBlock(config).bfloat16()
    for weight in block.to_empty(device=DEVICE).requires_grad_(False).parameters():
        weight.normal_(std=weight.shape[-1] ** -0.5)
    return block


def our_layer(spec, block):
    """With the same weights."""

    def stored(matrix):
        if spec.format is PLAIN:
            return Weight(matrix)
        scales = torch.full([-(-size // 128) for size in matrix.shape], 2.0**-8)
        return Weight((matrix * 2**8).to(torch.float8_e4m3fn), scales, format=FP8)

    backend, slots = gpu_backend(Precision()), {}
    for expert, (gate_up, down) in enumerate(
        zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
    ):
        slots[expert] = backend.device.empty(backend.expert_bytes(spec), dtype=torch.uint8)
        backend.pack_expert(
            spec, ExpertWeights(*map(stored, (*gate_up.chunk(2), down))), slots[expert]
        )
    gate, bank = (
        backend.pack_gate(GateSpec(), Weight(block.gate.weight)),
        backend.new_bank(spec, slots),
    )

    def run(x, topk_ids, weights, out):
        backend.gate(x, gate, topk_ids, weights)
        backend.fused_moe(x, topk_ids, weights, bank, out)

    return run


def compare(name, spec, block, bandwidth, peak):
    layer = our_layer(spec, block)
    for tokens in TOKENS:
        x = torch.randn(tokens, spec.hidden, dtype=torch.bfloat16, device=DEVICE)
        topk_ids = x.new_empty(tokens, spec.top_k, dtype=torch.int32)
        out = torch.empty_like(x)
        ours, theirs = partial(layer, x, topk_ids, topk_ids.float(), out), partial(block, x[None])
        ours()
        # Their gate is bfloat16, so a few of their tokens go to other experts.
        error = (out - theirs()[0]).float().norm(dim=1) / out.float().norm(dim=1)
        assert tokens < 16 or error.median() < 0.1, f"{name} is wrong at {tokens} tokens"

        our_time, their_time = wall_seconds(ours), wall_seconds(theirs)
        read = len(topk_ids.unique()) * spec.size(2)
        reading, multiplying = read / bandwidth, 2 * topk_ids.numel() * spec.parameters / peak
        bound, goal = ("matrix", 0.6) if multiplying > reading else ("copy", 0.8 * (read >= 256e6))
        ratio, share = their_time / our_time, max(reading, multiplying) / device_seconds(ours)
        missed = ratio < (2 if tokens <= 64 else 1) or share < goal
        print(
            f"{name:10}{spec.format.name:>7}{tokens:7}"
            f"{1e6 * our_time:10.0f}{1e6 * their_time:14.0f}"
            f"{ratio:7.2f}{share:6.0%} of {bound:7}{'MISSED' if missed else 'met':>7}",
            flush=True,
        )


def compare_layers():
    bandwidth, peak = limits()
    print(f"\nCopies at {bandwidth / 1e9:,.0f} GB/s, multiplies at {peak / 1e12:,.0f} TFLOP/s.")
    print("model      format tokens  ours, us  theirs, us    ratio   of the limit  targets")
    for name, family in MODELS.items():
        spec = published_spec(family).experts
        spec = spec if REAL else replace(spec, count=8, top_k=2, hidden=32, width=16)
        if REAL and torch.cuda.mem_get_info()[0] < 2.5 * spec.count * 2 * spec.parameters:
            print(f"{name}: left out, for want of memory")
            continue
        block = their_layer(spec)
        for format in dict.fromkeys([PLAIN, spec.format]):  # theirs is always bfloat16
            compare(name, replace(spec, format=format), block, bandwidth, peak)
        del block
        torch.cuda.empty_cache()
