"""Linear layers and experts against their reference twins, and in other batches."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from moeray.kernels.reference import ReferenceBackend
from moeray.model.spec import ExpertSpec
from moeray.quant.formats import PLAIN, ExpertWeights, Weight
from moeray.quant.fp8 import FP8
from moeray.quant.mxfp4 import MXFP4
from tests.support.backends import BACKENDS, BF16_EPSILON, blank, cases, every_path, exact, tuned
from tests.support.gemm import linear, mix, new_bank, random_layer
from tests.support.quantise import E2M1, E4M3

SIZES = [1, 2, 7, 16, 31, 64, 65, 130, 257]
every_format = pytest.mark.parametrize("format", [PLAIN, FP8, MXFP4], ids=str)


@every_path
def test_linear_matches_reference(path, dtype):
    for rows, inputs, outputs in cases(path, [*range(1, 8), 13, 17, 256, 257], SIZES, SIZES):
        operands = exact(rows, inputs), exact(outputs, inputs), exact(outputs) if rows % 2 else None
        expected = linear(ReferenceBackend(dtype), *operands)
        assert_close(linear(BACKENDS[path](dtype, 2), *operands), expected, atol=1e-4, rtol=0)


@every_path
def test_gated_and_by_head_linears_match_reference(path, dtype):
    def run(backend, x, weights):
        (heads, outputs, inputs), copy = weights.shape, backend.device.copy
        gated, by_head = (
            blank(backend, len(x), outputs),
            blank(backend, len(x), heads * outputs + 3),
        )
        backend.linear(copy(x[:, :inputs]), backend.pack_gated(*weights[:2]), gated)
        backend.linear_by_head(copy(x), backend.pack_by_head(weights), by_head)
        return gated.cpu(), by_head.cpu()

    for rows, inputs, outputs in cases(path, [1, 7, 70], [5, 64, 131], [1, 33, 65]):
        operands = exact(rows, 3 * inputs), exact(3, outputs, inputs) / 8
        expected = run(ReferenceBackend(dtype), *operands)
        actual = run(BACKENDS[path](dtype, 2), *operands)
        assert_close(actual, expected, atol=1e-4, rtol=0, equal_nan=True)


@every_path
def test_linear_rows_keep_their_bits_at_any_height_and_thread_count(path, dtype):
    x, weight = torch.randn(300, 301), torch.randn(130, 301)
    whole = linear(BACKENDS[path](dtype, 1), x, weight)
    for height, threads in cases(path, [*range(1, 8), 13, 17, 65], [1, 2, 5]):
        part = linear(BACKENDS[path](dtype, threads), x[7 : 7 + height], weight)
        assert torch.equal(part, whole[7 : 7 + height])


@every_path
@every_format
def test_experts_match_reference_on_plainly_expanded_weights(path, dtype, format):
    sizes = [32, 96, 160] if format is MXFP4 else [7, 128, 150]
    for *shape, bias in cases(path, [1, 9, 140], sizes, sizes, [False, True]):
        stored, expanded = random_layer(*shape, format, bias)
        expected = mix(ReferenceBackend(dtype), *expanded, actors=1)
        # The two may round to neighbouring values, inside the expert and again at its output.
        error = 1e-5 if dtype == torch.float32 else 4 * BF16_EPSILON
        for name in "reference", path:
            actual = mix(BACKENDS[name](dtype, 2), *stored, actors=2)
            assert_close(actual, expected, atol=error * max(1, expected.abs().max()), rtol=0)


@tuned
@pytest.mark.parametrize("format", [FP8, MXFP4], ids=str)
def test_every_code_has_its_exact_value(path, format):
    """The inner row is made to be (1, 0, 0, ...), so the output is the first column of `down`."""
    codes = (torch.arange(256) % 255).where(torch.arange(256) != 127, 0).byte()  # without NaN
    if format is FP8:
        stored, one, values = codes.view(torch.float8_e4m3fn), torch.ones(()), E4M3[codes.long()]
        zero = Weight(stored[:1].expand(32, 256), one.expand(1, 2), format=format)
        down = Weight(stored[:, None].expand(256, 32), one.expand(2, 1), format=format)
    else:
        one, values = torch.tensor(127).byte(), E2M1[codes.long() % 16]
        zero = Weight(codes[:1].expand(32, 128), one.expand(32, 8), format=format)
        down = Weight(codes[:, None].expand(256, 16), one.expand(256, 1), format=format)
    expert = ExpertWeights(
        replace(zero, bias=torch.full((32,), 64.0)),
        replace(zero, bias=torch.eye(32)[0] / 64),
        replace(down, bias=torch.zeros(256)),
    )
    batch = torch.ones(1, 256), np.zeros((1, 1), np.int32), torch.ones(1, 1)
    spec = ExpertSpec(1, 1, 256, 32, format, bias=True)
    assert_close(
        mix(BACKENDS[path](torch.float32, 1), spec, [expert], *batch, 1)[0],
        values,
        atol=0,
        rtol=1e-6,
    )


@every_path
@every_format
def test_experts_keep_their_bits_in_any_batch_and_placement(path, dtype, format):
    (spec, experts, x, topk_ids, weights), _ = random_layer(
        130 if path == "triton" else 600, 64, 96, format
    )
    whole = mix(BACKENDS[path](dtype, 1), spec, experts, x, topk_ids, weights, actors=1)
    for rows, actors, threads in (1, 2, 2), (5, 4, 1), (33, 3, 3):
        batch = x[:rows], topk_ids[:rows], weights[:rows]
        part = mix(BACKENDS[path](dtype, threads), spec, experts, *batch, actors)
        assert torch.equal(part, whole[:rows])


@pytest.mark.triton
@pytest.mark.parametrize("rows", [1, 30, 1100])
def test_grouping_on_the_device_gives_the_bits_of_grouping_on_the_host(rows):
    backend = BACKENDS["triton"](torch.bfloat16, 1)
    (spec, experts, x, topk_ids, weights), _ = random_layer(rows, 20, 9)
    copy, out = backend.device.copy, blank(backend, rows, 20)
    routing = copy(torch.from_numpy(topk_ids), torch.int32), copy(weights)
    backend.fused_moe(copy(x), *routing, new_bank(backend, spec, experts), out)
    assert torch.equal(out.cpu(), mix(backend, spec, experts, x, topk_ids, weights, actors=1))
