"""The real default model in bfloat16, against transformers. Run with -s to see the figures."""

import asyncio
from types import SimpleNamespace

import pytest
import torch

from moeray.nn import load_with_remote_experts
from moeray.settings import DEFAULT_MODEL
from tests.support.granite import read_texts, transformers_logprobs
from tests.support.local import local_server
from tests.support.tiny import oracle_logits

pytestmark = pytest.mark.granite


def report(name, truth, logprobs):
    divergence = (truth.exp() * (truth - logprobs)).sum(-1).mean().item()
    agreement = (truth.argmax(-1) == logprobs.argmax(-1)).float().mean().item()
    print(f"\n{name}: mean KL {divergence:.5f}, same top token {agreement:.1%}")
    return divergence


@pytest.fixture(scope="module", params=[40, pytest.param(512, marks=pytest.mark.extra)])
def oracle(request):
    texts = read_texts(request.param)
    truth = transformers_logprobs(texts, torch.float32)
    theirs = transformers_logprobs(texts, torch.bfloat16)
    return texts, truth, report("transformers in bfloat16", truth, theirs)


@pytest.mark.parametrize("backend", ["native", "dot"])
def test_as_close_to_float32_as_transformers_own_bfloat16(oracle, backend):
    texts, truth, their_divergence = oracle
    with local_server(DEFAULT_MODEL, backend) as server:
        ours = torch.cat(server.logits(texts, decoded=8)).log_softmax(-1)
    assert report(f"moeray, {server.admin.status().kernels}", truth, ours) <= their_divergence


def test_so_is_transformers_with_remote_experts_in_a_tenth_of_the_memory(oracle):
    def run_experts(layer, x, experts, weights):
        return asyncio.run(
            server.router.layers.forward(layer, x, experts.astype("int32"), weights)
        ).output

    texts, truth, their_divergence = oracle
    with local_server(DEFAULT_MODEL) as server:
        client = SimpleNamespace(run_experts=run_experts)
        model = load_with_remote_experts(DEFAULT_MODEL, client, dtype=torch.bfloat16)
        ours = torch.cat([oracle_logits(model, text) for text in texts]).log_softmax(-1)
    assert report("transformers with remote experts", truth, ours) <= 1.25 * their_divergence
    assert model.num_parameters() < 0.1 * (model.num_parameters() + 24 * 32 * 3 * 1024 * 512)


@pytest.mark.parametrize("quantize", ["int8", "int8-experts"])
def test_int8_is_at_most_three_and_a_half_times_as_far(oracle, quantize):
    texts, truth, their_divergence = oracle
    with local_server(DEFAULT_MODEL, quantize=quantize) as server:
        ours = torch.cat(server.logits(texts, decoded=8)).log_softmax(-1)
    assert report(f"moeray, {quantize}", truth, ours) <= 3.5 * their_divergence
