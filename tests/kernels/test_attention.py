"""RoPE, the cache and attention against their reference twins, and in other chunks."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from moeray.kernels.interface import PAGE_TOKENS, AttentionMetadata
from moeray.kernels.reference import ReferenceBackend
from moeray.model.spec import AttentionSpec, MLASpec, RopeSpec
from tests.support.backends import (
    BACKENDS,
    BF16_EPSILON,
    blank,
    cases,
    every_path,
    exact,
    is_interpreted,
)


def attend(backend, spec, texts, chunk, cache=None):
    """Feed `texts`, each [tokens, qkv_width], side by side and `chunk` rows at a time."""
    longest, copy = max(map(len, texts)), backend.device.copy
    pages = -(-longest // PAGE_TOKENS)
    owned = np.random.default_rng(0).permutation(len(texts) * pages).astype(np.int32)
    owned = owned.reshape(len(texts), pages)
    cache = cache or backend.new_kv_cache(spec, owned.size)
    angles = torch.outer(torch.arange(longest).float(), torch.tensor(spec.rope.frequencies))
    rotations = copy(torch.stack([angles.cos(), angles.sin()], 1))
    sinks = copy(torch.linspace(-2, 4, spec.heads)) if spec.sinks else None
    outputs = [[] for _ in texts]
    for start in range(0, longest, chunk):
        active = [number for number, text in enumerate(texts) if len(text) > start]
        parts = [texts[number][start : start + chunk] for number in active]
        lengths = [len(part) for part in parts]
        positions = np.concatenate([np.arange(start, start + n) for n in lengths])
        starts = np.cumsum([0, *lengths])
        metadata = AttentionMetadata(
            starts.astype(np.int32), positions.astype(np.int32), owned[active]
        )
        table = backend.page_table(metadata, spec.window)
        qkv, out = copy(torch.cat(parts)), blank(backend, sum(lengths), spec.output_width)
        backend.rope_and_cache(qkv, rotations, table, cache)
        backend.attention(qkv, table, cache, sinks, out)
        for number, part in zip(active, out.cpu().split(lengths), strict=True):
            outputs[number].append(part)
    return [torch.cat(parts) for parts in outputs]


def attention_spec(kv_heads=1, group=3, key=22, value=70, window=None, kind="plain"):
    rope = RopeSpec(tuple(0.7**n for n in range(key // 2 - key // 6)))
    spec = AttentionSpec(kv_heads * group, kv_heads, key, value, key**-0.5, rope, window)
    if kind == "latent":
        widths = {"head_dim": rope.width + value, "scale": (rope.width + value) ** -0.5}
        return replace(spec, kv_heads=1, latent=MLASpec(None, 1, 1, False), **widths)
    return replace(spec, sinks=True, value_scale=0.7) if kind == "sinks" else spec


def tolerance(dtype):
    """Values reach about 4. Rotated keys are rounded, and on most paths queries and shares too."""
    return {"atol": 1e-5 if dtype == torch.float32 else 8 * BF16_EPSILON, "rtol": 0}


@every_path
def test_attention_matches_reference(path, dtype):
    lengths = [[1, 2], [66, 1], [13]] if is_interpreted(path) else [[1], [63, 2, 64], [131, 65]]
    for *shape, sizes, chunk in cases(
        path,
        [1, 2],
        [1, 2, 5, 29, 70],
        [2, 7, 64, 75],
        [1, 16, 64, 129],
        [None, 1, 5, 64, None, 100],
        ["plain", "sinks", "latent"],
        lengths,
        [13, 64, 200],
    ):
        spec = attention_spec(*shape)
        texts = [exact(length, spec.qkv_width) for length in sizes]
        expected = attend(ReferenceBackend(dtype), spec, texts, 200)
        assert_close(
            attend(BACKENDS[path](dtype, 2), spec, texts, chunk), expected, **tolerance(dtype)
        )


@every_path
@pytest.mark.parametrize(("window", "kind"), [(None, "latent"), (70, "sinks"), (600, "plain")])
def test_long_attention_is_right_and_keeps_its_bits_in_any_chunks(path, dtype, window, kind):
    length, chunks = (140, [23]) if is_interpreted(path) else (1100, [1, 7, 500])
    spec = attention_spec(window=window, kind=kind)
    text = exact(length, spec.qkv_width)
    (whole,) = attend(BACKENDS[path](dtype, 1), spec, [text], length)
    assert_close([whole], attend(ReferenceBackend(dtype), spec, [text], length), **tolerance(dtype))
    for chunk in chunks:
        beside = [torch.randn(5, spec.qkv_width), text]
        assert torch.equal(attend(BACKENDS[path](dtype, 2), spec, beside, chunk)[1], whole)


@every_path
@pytest.mark.parametrize("kind", ["plain", "latent"])
def test_nan_left_in_a_page_does_not_reach_its_next_user(path, dtype, kind):
    spec, backend = attention_spec(key=7, kind=kind), BACKENDS[path](dtype, 2)
    text, cache = torch.randn(7, spec.qkv_width), backend.new_kv_cache(spec, 1)
    attend(backend, spec, [torch.full((12, spec.qkv_width), torch.nan)], 12, cache)
    (reused,), (fresh,) = attend(backend, spec, [text], 3, cache), attend(backend, spec, [text], 3)
    assert torch.equal(reused, fresh)
