"""Serves random weights in MiMo-V2-Flash's published format and at its true widths.

    python -m benchmarks.mimo_widths FOLDER

It writes 11 GB there unless that is done, and needs 16 GiB of memory. It reports the actors'
memory against their experts' bytes on disk, and their speed against the memory's.
"""

import json
import sys
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from safetensors.torch import save_file

from benchmarks.ceilings import bandwidth
from benchmarks.reporting import busiest
from tests.support.served import serving
from tests.support.specs import write_config
from tests.support.tiny import byte_tokenizer

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCABULARY = 4096, 2048, 160, 8, 152576
SLIDES, SPARSE = [0, 1, 1], [0, 1, 1]
TOKENS = 60


def fp8(name, outputs, inputs, scale_rows=None):
    noise = np.random.default_rng().bytes(outputs * inputs)
    codes = np.frombuffer(noise, np.uint8) & 0xF7  # no NaN
    scales = torch.rand(scale_rows or outputs // 128, inputs // 128) * inputs**-0.5 / 30
    weight = torch.from_numpy(codes).view(torch.float8_e4m3fn).view(outputs, inputs)
    return {f"{name}.weight": weight, f"{name}.weight_scale_inv": scales}


def plain(*shape):
    return torch.empty(shape, dtype=torch.bfloat16).uniform_(-0.02, 0.02)


def files():
    """Each file's name and tensors."""
    ones = torch.ones(HIDDEN, dtype=torch.bfloat16)
    yield "embedding", {"model.embed_tokens.weight": plain(VOCABULARY, HIDDEN) * 50}
    yield "final", {"model.norm.weight": ones, "lm_head.weight": plain(VOCABULARY, HIDDEN)}
    yield "mtp", {"model.mtp.layers.0.enorm.weight": ones}
    for layer, (slides, sparse) in enumerate(zip(SLIDES, SPARSE, strict=True)):
        kv_heads = 8 if slides else 4
        own = {f"{name}_layernorm.weight": ones.clone() for name in ("input", "post_attention")}
        own |= fp8("self_attn.q_proj", 64 * 192, HIDDEN)
        own |= fp8("self_attn.k_proj", kv_heads * 192, HIDDEN, None if slides else 2 * kv_heads)
        own |= fp8("self_attn.v_proj", kv_heads * 128, HIDDEN)
        own["self_attn.o_proj.weight"] = plain(HIDDEN, 64 * 128)
        own |= {"self_attn.attention_sink_bias": plain(64)} if slides else {}
        up, down = ({}, {}) if sparse else (own, own)
        if sparse:
            own["mlp.gate.weight"] = plain(EXPERTS, HIDDEN).float()
            own["mlp.gate.e_score_correction_bias"] = torch.zeros(EXPERTS)
        width = WIDTH if sparse else 16384
        for prefix in [f"mlp.experts.{n}" for n in range(EXPERTS)] if sparse else ["mlp"]:
            up |= fp8(f"{prefix}.gate_proj", width, HIDDEN)
            up |= fp8(f"{prefix}.up_proj", width, HIDDEN)
            down |= fp8(f"{prefix}.down_proj", HIDDEN, width)
        parts = {"": own} | ({"_linear_fc1": up, "_linear_fc2": down} if sparse else {})
        for suffix, tensors in parts.items():
            yield f"{layer}{suffix}", {f"model.layers.{layer}.{k}": v for k, v in tensors.items()}


def write_checkpoint(folder):
    folder.mkdir(parents=True, exist_ok=True)
    layers = {"num_hidden_layers": 3, "hybrid_layer_pattern": SLIDES, "moe_layer_freq": SPARSE}
    write_config("mimo_v2_flash", folder, n_routed_experts=EXPERTS, **layers)
    byte_tokenizer().save_pretrained(folder)
    index = {}
    for name, tensors in files():
        save_file(tensors, folder / f"model_{name}.safetensors")
        index |= dict.fromkeys(tensors, f"model_{name}.safetensors")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def main(folder):
    if not (folder / "model.safetensors.index.json").exists():
        write_checkpoint(folder)
    on_disk = sum(path.stat().st_size for path in folder.glob("*_linear_fc*"))
    with serving(folder, "--kv-cache-gib", 0.5) as server:
        client = server.client
        for seed in range(5):
            options = {"max_tokens": TOKENS, "temperature": 1.0, "seed": seed, "ignore_eos": True}
            seconds, limit = busiest(client, partial(client.generate, [1], **options)), bandwidth()
            speed = TOKENS * TOP_K * on_disk / EXPERTS / seconds
            print(f"One-token experts: {speed / 1e9:.1f} GB/s, {speed / limit:.0%} of the memory's")
        seconds = busiest(client, partial(client.generate, list(range(1, 513)), max_tokens=1))
        operations = 2 * 512 * TOP_K * sum(SPARSE) * 3 * HIDDEN * WIDTH
        print(f"512-token experts: {operations / seconds / 1e9:.0f} GFLOP/s")
        actors = [psutil.Process(actor.pid) for actor in client.status().actors]
        held = sum(actor.memory_full_info().pss for actor in actors)
        print(f"Actors' PSS: {held / on_disk:.3f} of the {on_disk / 1e9:.2f} GB on disk")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
