"""The norms, the gate and the rounding of rows."""

import pytest
import torch
from torch.testing import assert_close

from moeray.kernels.devices import as_tensor
from moeray.kernels.interface import SpanNorm
from moeray.model.spec import GateSpec
from moeray.quant.formats import Weight
from tests.support.backends import BACKENDS, TRITON, blank, cases, tuned

RULES = {
    "granite": GateSpec(),
    "qwen": GateSpec(normalise=False),
    "gpt-oss": GateSpec(bias="logits"),
    "mimo": GateSpec("sigmoid", bias="choice"),
    "deepseek": GateSpec("sigmoid", scale=2.5, bias="choice", groups=4, top_groups=2),
    "unnormalised": GateSpec("sigmoid", normalise=False, bias="choice"),
}
every_rule = pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
every_backend = pytest.mark.parametrize("path", ["reference", "portable", TRITON])


@tuned
def test_norms_match_reference(path):
    def run(backend, start, update, weight, spans):
        copy, out = backend.device.copy, blank(backend, *start.shape)
        residual, parts = copy(start), copy(start)
        backend.add_rms_norm(residual, copy(update), 0.3, copy(weight), 1e-2, out)
        backend.norm_spans(parts, SpanNorm(copy(spans, torch.int32), copy(weight), 1e-2))
        return residual.cpu(), out.cpu(), parts.cpu()

    for rows, width in cases(path, [1, 3, 20], [4, 31, 64, 65, 300]):
        spans = torch.tensor([[1, width // 4], [width // 2, width // 2]])
        operands = torch.randn(rows, width), torch.randn(rows, width), torch.randn(width), spans
        assert_close(*(run(BACKENDS[n](torch.float32, 2), *operands) for n in (path, "reference")))


def test_export_rounds_as_torch_does():
    bits = torch.randint(-(2**31), 2**31, (64, 1001), dtype=torch.int32)
    bits[0, :4] = torch.tensor([0x3F808000, 0x3F818000, 0x7F7FFFFF, 0x7FFFFFFF])  # ties, max, NaN
    x = bits.view(torch.float32)
    exported = as_tensor(BACKENDS["native"](torch.bfloat16, 1).to_host(x))
    assert_close(exported, x.bfloat16(), atol=0, rtol=0, equal_nan=True)


def gate(path, rule, x, weight, bias, top_k):
    backend = BACKENDS[path](torch.float32, 2)
    experts = backend.device.empty(len(x), top_k, dtype=torch.int32)
    packed, weights = (
        backend.pack_gate(rule, Weight(weight, bias=rule.bias and bias)),
        blank(backend, len(x), top_k),
    )
    for _ in range(2):  # the first call must leave its scratch memory fit for use
        backend.gate(backend.device.copy(x), packed, experts.fill_(-1), weights)
    return experts.cpu(), weights.cpu()


@tuned
@every_rule
def test_gate_matches_reference_with_many_ties(path, rule):
    for rows, experts, top_k in cases(path, [1, 16, 19], [12, 32, 384], [1, 3, 6]):
        shapes = (rows, 70), (experts, 70), (experts,)
        operands = [torch.randint(-1, 2, shape) / 2 for shape in shapes]
        assert_close(*(gate(name, rule, *operands, top_k) for name in (path, "reference")))


@tuned
def test_a_gates_rows_keep_their_bits_in_any_batch(path):
    x, *weights = torch.randn(40, 70), torch.randn(40, 70) / 8, torch.randn(40)
    whole, part = (gate(path, RULES["deepseek"], rows, *weights, 4) for rows in (x, x[21:24]))
    assert_close(part, [each[21:24] for each in whole], atol=0, rtol=0)


@every_backend
@every_rule
def test_ties_go_to_the_lowest_ids_and_nan_gets_distinct_valid_ones(path, rule):
    x = torch.tensor([[1.0] * 8, [torch.nan] * 8])
    experts, weights = gate(path, rule, x, torch.zeros(12, 8), torch.zeros(12), 4)
    assert experts[0].tolist() == [0, 1, 2, 3]
    assert len(set(weights[0].tolist())) == 1
    assert len(set(experts[1].tolist()) & set(range(12))) == 4
