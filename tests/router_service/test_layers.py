"""Single layers in the router: a saved one, requests in one hop, and routing from the caller."""

import asyncio
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from moeray import InvalidRequest, Refused
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.nn import load_with_remote_experts
from tests.support.families import FAMILIES
from tests.support.layers import KINDS, random_layer
from tests.support.local import local_server
from tests.support.tiny import oracle_logits, random_tokens

BACKENDS = ["reference", "native", pytest.param("triton", marks=pytest.mark.triton)]


def forward(server, *arguments):
    return asyncio.run(server.router.layers.forward(*arguments))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_layer_is_served_as_it_was_trained(kind, backend, tmp_path):
    layer, x = random_layer(kind), 3 * torch.randn(13, 21)
    layer.save(tmp_path)
    with local_server(tmp_path, backend, step_tokens=8) as server:
        assert_close(torch.from_numpy(forward(server, 0, x.numpy()).output), layer(x))
        assert server.admin.load().expert_tokens.tolist() == [layer.expert_load.tolist()]


def test_a_layer_generates_nothing_and_never_mixes_two_saves(tmp_path):
    random_layer("relu").bfloat16().save(tmp_path)
    with local_server(tmp_path) as server:
        assert server.admin.status().dtype == "bfloat16"
        with pytest.raises(Refused, match="only Forward"):
            server.generate(text="Hi")
        x = torch.randn(13, 21).numpy()
        expected, everything = forward(server, 0, x).output, np.ones((1, 7), bool)
        random_layer("relu", seed=1).bfloat16().save(tmp_path)
        for shard in server.shards:  # as a new process would, which has yet to open the files
            shard.load(PinnedCheckpoint(server.pool.pinned.version), everything, version=2)
        assert np.array_equal(forward(server, 0, x).output, expected)


def test_concurrent_calls_share_hops_keep_their_bits_and_fail_alone(folder):
    async def together():
        return await asyncio.gather(
            *(server.router.layers.forward(*c) for c in calls), return_exceptions=True
        )

    calls = [(n % 2, torch.randn(1 + n, 75).numpy()) for n in range(12)]
    with local_server(folder, expert_actors=1) as server:
        alone, hops, run = [forward(server, *call) for call in calls], [], server.shards[0].run
        server.shards[0].run = lambda layer, *rest: hops.append(layer) or run(layer, *rest)
        calls.append((0, np.full((1, 75), 1e30, np.float32)))
        *answers, overflow = asyncio.run(together())
    assert hops == [0, 1]
    assert isinstance(overflow, InvalidRequest)
    assert_close([*map(vars, answers)], [*map(vars, alone)], atol=0, rtol=0)


def test_the_callers_routing_gives_the_gates_bits_and_is_checked(folder):
    x = torch.randn(9, 75).numpy()
    with local_server(folder) as server:
        whole = forward(server, 1, x)
        experts, weights = whole.experts, whole.weights
        assert np.array_equal(forward(server, 1, x, experts, weights).output, whole.output)
        for routing, message in [
            ((experts + 8, weights), "There is no expert"),
            ((experts - 8, weights), "There is no expert"),
            ((experts[:8], weights), r"experts must have the shape \[9, 3\]"),
            ((weights, weights), "experts must be int32"),
            ((experts, weights * np.inf), "Row 0 of weights"),
        ]:
            with pytest.raises(InvalidRequest, match=message):
                forward(server, 1, x, *routing)


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_transformers_gives_its_own_logits_with_remote_experts(checkpoints, family):
    def run_experts(layer, x, experts, weights):
        return forward(server, layer, x, experts.astype(np.int32), weights).output

    (folder, oracle), tokens = checkpoints(family), random_tokens(20)
    with local_server(folder, dtype="float32") as server:
        model = load_with_remote_experts(folder, SimpleNamespace(run_experts=run_experts))
        assert_close(oracle_logits(model, tokens), oracle_logits(oracle, tokens), atol=1e-4, rtol=0)
    assert type(model) is type(oracle)
    assert {*model.state_dict()} == {
        name for name in oracle.state_dict() if ".experts." not in name
    }
