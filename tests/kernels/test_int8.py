"""Rotated int8 against its plain twin and against floats, and across batches."""

from dataclasses import replace
from functools import reduce

import pytest
import torch
from torch.testing import assert_close

from moeray.kernels.quantise import quantise_expert
from moeray.quant.int8 import INT8, INT8_SIGNS
from tests.support.backends import BACKENDS, TRITON, cases
from tests.support.gemm import linear, mix, random_layer

every_path = pytest.mark.parametrize("path", ["portable", "dot", TRITON])


def int8(path, threads=2):
    return BACKENDS[path](torch.bfloat16, threads, quantize="int8")


def error(actual, expected):
    return (actual - expected).norm() / expected.norm()


@every_path
def test_linear_matches_reference(path):
    sizes = [1, 7, 128, 131, 520]
    for rows, inputs, outputs in cases(
        path, [*range(1, 8), 18 if path == "triton" else 257], sizes, sizes
    ):
        # Sums of small integers are exact, so both round the same numbers.
        x, weight = (torch.randint(-40, 41, (n, inputs)) / 16 for n in (rows, outputs))
        operands = x, weight, torch.randn(outputs) if rows % 2 else None
        expected = linear(int8("reference"), *operands)
        actual = linear(int8(path), *operands)
        if path == "portable":  # whose inputs have more scales, and so round another way
            assert_close(actual, expected, atol=0.15 * inputs**0.5, rtol=0)
        else:
            assert_close(actual, expected, atol=1e-4 * inputs**0.5, rtol=1e-5)


@every_path
def test_outliers_and_means_do_no_harm_and_a_nan_spoils_only_its_row(path):
    x, weight = torch.randn(7, 512), torch.randn(300, 512)
    x[0, 3], x[1], x[2], x[3], x[4], x[5, 200], x[6, 0] = (
        300,
        x[1] + 9,
        x[2] * 1e-12,
        x[3] * 1e15,
        0,
        torch.nan,
        torch.inf,
    )
    out = linear(int8(path), x, weight)
    assert all(error(out[n].double(), (x @ weight.T)[n].double()) < 0.015 for n in range(4))
    assert not out[4].any()
    assert out[5:].isnan().all()


@every_path
def test_no_sum_overflows_even_where_inputs_and_weights_line_up(path):
    """Rows are made in the rotated space: flat, lone codes, neighbours, and a 16-bit sum's."""
    lanes, signs = torch.arange(1024), torch.tensor(INT8_SIGNS)
    patterns = [lanes >= 0, lanes % 32 == 0, lanes % 32 < 2, lanes % 4 < 2, lanes % 16 < 2]
    rotation = reduce(torch.kron, [torch.tensor([[1.0, 1], [1, -1]])] * 7)
    rotated = torch.cat([torch.stack(patterns).float(), torch.randn(3, 1024)])
    rows = (torch.cat([rotated, -rotated]).view(-1, 128) @ rotation * signs).view(-1, 1024)
    scale = rows.norm(dim=1)[:, None] * rows.norm(dim=1)
    assert_close(linear(int8(path), rows, rows) / scale, rows @ rows.T / scale, atol=0.02, rtol=0)


@every_path
def test_rows_keep_their_bits_in_any_batch(path):
    x, weight = torch.randn(40, 301), torch.randn(130, 301)
    whole = linear(int8(path, 1), x, weight)
    for height in 1, 5, 17:
        assert torch.equal(linear(int8(path), x[7 : 7 + height], weight), whole[7 : 7 + height])


@every_path
@pytest.mark.parametrize("bias", [False, True])
def test_experts_are_near_their_floats_and_nearer_the_reference(path, bias):
    (spec, experts, *batch), _ = random_layer(9, 150, 70, bias=bias)
    stored = replace(spec, format=INT8), [quantise_expert(expert, INT8) for expert in experts]
    actual = mix(int8(path), *stored, *batch, actors=2)
    assert (
        error(actual, mix(BACKENDS["reference"](torch.float32, 1), spec, experts, *batch, 1)) < 0.03
    )
    assert error(actual, mix(int8("reference"), *stored, *batch, actors=1)) < (
        0.02 if path == "portable" else 0.004
    )
