"""What the decoder reports besides logits, against transformers."""

import asyncio

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from tests.support.families import tiny_model
from tests.support.local import local_server
from tests.support.tiny import oracle_routing, random_tokens, save

both_backends = pytest.mark.parametrize("backend", ["reference", "portable"])


@both_backends
def test_forward_matches_transformers_moe_block(backend, model, folder):
    hidden = torch.randn(100, 75, generator=torch.Generator().manual_seed(0))
    block = model.model.layers[1].block_sparse_moe
    with local_server(folder, backend, dtype="float32", step_tokens=37) as server:
        layer = asyncio.run(server.router.layers.forward(1, hidden.numpy()))
    logits, experts = (hidden @ block.router.weight.T).topk(3)
    weights = logits.softmax(-1)
    assert np.array_equal(layer.experts, experts)
    assert_close(torch.from_numpy(layer.weights), weights)
    assert_close(torch.from_numpy(layer.output), block(hidden[None])[0], atol=1e-5, rtol=0)


def test_reported_routing_and_logprobs_are_transformers(model, folder):
    prompt = random_tokens(50)
    with local_server(folder, dtype="float32", step_tokens=16) as server:
        answer = server.generate(
            token_ids=prompt, max_tokens=9, logprobs=2, prompt_logprobs=2, routed_experts=True
        )
    tokens = prompt + answer.token_ids
    logits, routing = oracle_routing(model, tokens[:-1])
    assert np.array_equal(answer.routed_experts, routing)

    first, *entries = answer.prompt_logprobs + answer.logprobs
    assert (first.token_id, first.logprob) == (prompt[0], None)
    expected = logits.log_softmax(-1)
    for entry, token, logprobs in zip(entries, tokens[1:], expected, strict=True):
        assert entry.token_id == token
        assert entry.logprob == pytest.approx(logprobs[token].item(), abs=1e-4)
        assert [other.token_id for other in entry.top] == logprobs.topk(2).indices.tolist()
    assert answer.token_ids == expected[49:].argmax(-1).tolist()


@pytest.mark.parametrize("actors", [2, 9])
def test_actors_with_no_tokens_or_all_of_them_do_not_hang(actors, tmp_path):
    model = tiny_model(num_experts_per_tok=1)
    for layer in model.model.layers:
        layer.block_sparse_moe.router.weight.zero_()  # a tie, so expert 0 gets every token
    with local_server(save(model, tmp_path), expert_actors=actors) as server:
        server.generate(token_ids=random_tokens(20), max_tokens=5, ignore_eos=True)
        metrics = server.router.pool_metrics
    assert metrics.expert_tokens.tolist() == [[24, 0, 0, 0, 0, 0, 0, 0]] * 2
    assert 0 in [actor.rows for actor in metrics.actors.values()]
