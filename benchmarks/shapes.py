"""Serves a few layers of random weights at the true widths of Mixtral and of Qwen3-30B-A3B.

    python -m benchmarks.shapes FOLDER

It writes 10 GB there unless that is done. Qwen3 has 152,000 words, and its random logits are nearly
flat, which is the worst case for sampling. MOERAY_* variables apply.
"""

import itertools
import string
import sys
import time
from pathlib import Path
from statistics import median

import numpy as np
import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.ceilings import bandwidth
from benchmarks.reporting import busiest
from moeray.checkpoint.config import read_spec
from tests.support.served import serving
from tests.support.specs import write_config
from tests.support.tiny import byte_tokenizer

LAYERS, TOKENS = 2, 24
RULES = {
    "greedy": {},
    "sampled": {"temperature": 1},
    "top-p": {"temperature": 1, "top_p": 0.95},
    "top-k": {"temperature": 1, "top_k": 50},
    "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.1},
    "20 logprobs": {"logprobs": 20},
    "a regex": {"regex": "[a-z ]{900}", "ignore_eos": False},
}


def write_checkpoint(family, folder):
    folder.mkdir(parents=True)
    config = AutoConfig.from_pretrained(write_config(family, folder, num_hidden_layers=LAYERS))
    with torch.device("meta"):
        shapes = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).state_dict()
    tensors = {
        name: torch.empty_like(meta, device="cpu").uniform_(-0.03, 0.03).add_("norm" in name)
        for name, meta in shapes.items()
    }
    tensors["model.embed_tokens.weight"] *= 50  # or every token would take the same experts
    save_file(tensors, folder / "model.safetensors")
    words = map("".join, itertools.product(string.ascii_letters, repeat=4))
    byte_tokenizer(itertools.islice(words, config.vocab_size - 257)).save_pretrained(folder)


def random_prompts(streams, tokens):
    return np.random.default_rng().integers(1, 30_000, (streams, tokens)).tolist()


def decode(client, streams, **rule):
    """Seconds a step."""
    start = time.perf_counter()
    options = {"max_tokens": TOKENS, "ignore_eos": True} | rule
    answers = client.generate_many(random_prompts(streams, 1), **options)
    return (time.perf_counter() - start) / max(len(answer.token_ids) for answer in answers)


def experts(client, spec):
    weights = LAYERS * spec.top_k * spec.parameters
    size = weights * (1 if client.status().quantize else 2)
    speed = median(TOKENS * size / busiest(client, lambda: decode(client, 1)) for _ in range(3))
    print(f"  one-token experts: {speed / 1e9:.1f} GB/s, of the memory's {bandwidth() / 1e9:.1f}")
    seconds = busiest(client, lambda: client.generate_many(random_prompts(1, 512), max_tokens=1))
    print(f"  512-token experts: {2 * 512 * weights / seconds / 1e9:.0f} GOP/s")


def sampling(client):
    for streams in 1, 16:
        rounds = [[decode(client, streams, **rule) for rule in RULES.values()] for _ in range(3)]
        steps = zip(RULES, 1e3 * np.median(rounds, 0), strict=True)
        print(f"  ms a step of {streams}:", ", ".join(f"{name} {ms:.1f}" for name, ms in steps))


def main(root):
    for family in "mixtral", "qwen3_moe":
        if not (folder := root / family).exists():
            write_checkpoint(family, folder)
        print(family)
        with serving(folder, "--kv-cache-gib", 0.5, "--no-speculation") as server:
            experts(server.client, read_spec(folder).experts)
            if family == "qwen3_moe":
                sampling(server.client)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
