"""Each family and format against transformers, in a packed batch of chunked prefill and decode."""

import asyncio
import copy
from itertools import product

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from moeray import InvalidRequest, MoerayError
from tests.support.backends import is_interpreted
from tests.support.families import FAMILIES, YARN, tiny_model
from tests.support.local import bits, local_server
from tests.support.published import QUANTISED
from tests.support.requests import REQUESTS
from tests.support.tiny import oracle_logits, random_tokens, save

pytestmark = pytest.mark.slow

TRITON = pytest.param("triton", marks=pytest.mark.triton)
every_family = pytest.mark.parametrize("family", FAMILIES)
every_checkpoint = pytest.mark.parametrize("family", [*FAMILIES, *QUANTISED])
VARIANTS = {
    "round and tied": (
        "granitemoe",
        {
            "hidden_size": 128,
            "intermediate_size": 64,
            "num_attention_heads": 2,
            "attention_bias": False,
            "tie_word_embeddings": True,
            "logits_scaling": 10.0,
        },
    ),
    "384 experts": (
        "mimo_v2_flash",
        {"n_routed_experts": 384, "num_experts_per_tok": 8, "moe_intermediate_size": 5},
    ),
    "yarn and biases": ("qwen3_moe", {"rope_parameters": YARN, "attention_bias": True}),
    "full-rank queries": (
        "deepseek_v3",
        {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False},
    ),
}


def assert_matches(folder, model, backend):
    """The texts pass every window and, unless the kernels are interpreted, a page's end."""
    lengths, decoded, step = ([9, 2], 1, 6) if is_interpreted(backend) else ([150, 7, 66], 5, 37)
    texts = [random_tokens(length, seed=length) for length in lengths]
    with local_server(folder, backend, dtype="float32", step_tokens=step) as server:
        for actual, text in zip(server.logits(texts, decoded), texts, strict=True):
            assert_close(actual, oracle_logits(model, text), atol=1e-4, rtol=0)
        return server.router.pool_metrics.expert_tokens


@pytest.mark.parametrize("backend", ["reference", "portable", TRITON])
@every_family
def test_float32_logits_match_transformers(checkpoints, family, backend):
    assert_matches(*checkpoints(family), backend)


@pytest.mark.parametrize("backend", ["reference", "portable", TRITON])
@pytest.mark.parametrize("name", QUANTISED)
def test_quantised_checkpoints_match_their_plain_expansion(checkpoints, name, backend):
    assert_matches(*checkpoints(name), backend)


@pytest.mark.parametrize("backend", ["reference", "portable", TRITON])
@pytest.mark.parametrize("variant", VARIANTS)
def test_other_shapes_and_options_match_transformers(variant, backend, tmp_path):
    model = tiny_model(VARIANTS[variant][0], **VARIANTS[variant][1])
    loads = assert_matches(save(model, tmp_path, max_shard_size="200KB"), model, backend)
    assert loads[:, -loads.shape[1] // 4 :].any()


def on_triton(family):
    """The interpreter takes over a minute for each, so every run has only one."""
    extra = [] if family == "mimo_v2_flash" else [pytest.mark.extra]
    return pytest.param(family, "triton", marks=[pytest.mark.triton, *extra])


@pytest.mark.parametrize(
    ("family", "backend"), [*product(FAMILIES, ["portable", "dot"]), *map(on_triton, FAMILIES)]
)
def test_bfloat16_is_as_close_as_transformers_own(family, backend, tmp_path):
    model, text = tiny_model(family), random_tokens(400)
    model.load_state_dict({name: tensor.bfloat16() for name, tensor in model.state_dict().items()})
    truth = oracle_logits(model, text)
    theirs = oracle_logits(load_bfloat16(save(model, tmp_path)), text)
    with local_server(tmp_path, backend) as server:
        (ours,) = server.logits([text])
    assert (ours - truth).abs().mean() <= (theirs - truth).abs().mean()


def load_bfloat16(folder):
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16, **eager)


def test_a_float16_checkpoint_with_stacked_experts_matches_transformers(tmp_path):
    model = tiny_model("qwen2_moe")
    model.load_state_dict({name: tensor.half() for name, tensor in model.state_dict().items()})
    assert_matches(
        save(copy.deepcopy(model).half(), tmp_path, save_original_format=False), model, "portable"
    )


@pytest.mark.parametrize("backend", ["portable", "dot"])
@every_checkpoint
def test_same_bits_in_a_crowd_on_other_actors_and_after_preemption(checkpoints, family, backend):
    # The first four reach their second page together, which even a short window then needs.
    requests = [REQUESTS[5 + n] | {"token_ids": random_tokens(55 + n, n)} for n in range(4)]
    folder, requests = checkpoints(family)[0], [*requests, REQUESTS[9]]
    with local_server(folder, backend, threads=1, expert_actors=1) as server:
        alone = [bits(server.generate(**request)) for request in requests]
    with local_server(folder, backend, expert_actors=3, step_tokens=48, pages=5) as server:
        assert [bits(answer) for answer in server.generate_all(requests)] == alone
        assert server.metric("num_preemptions_total") > 0


@pytest.mark.triton
@every_checkpoint
def test_triton_generates_the_same_bits_in_a_crowd(checkpoints, family):
    requests = [REQUESTS[n] | {"token_ids": random_tokens(3 + n), "max_tokens": 3} for n in (1, 9)]
    with local_server(checkpoints(family)[0], "triton", expert_actors=1) as server:
        alone = server.generate(**requests[0])
    with local_server(checkpoints(family)[0], "triton", expert_actors=3) as server:
        assert bits(server.generate_all(requests)[0]) == bits(alone)
    assert len(alone.token_ids) == 3


def test_layers_keep_their_numbers_where_some_are_dense(checkpoints):
    folder, model = checkpoints("qwen2_moe")
    hidden = torch.randn(9, 75)
    with local_server(folder, dtype="float32") as server:
        mixed = asyncio.run(server.router.layers.forward(2, hidden.numpy()))
        with pytest.raises(InvalidRequest, match="Layer 1 is dense"):
            asyncio.run(server.router.layers.forward(1, hidden.numpy()))
        assert server.admin.status().layer_numbers == [0, 2]
        expert, series = mixed.experts[0, 0], server.router.pool_metrics.by_expert().decode()
        assert f'total{{expert="{expert}",layer="2"}} {np.sum(mixed.experts == expert)}\n' in series
        answer = server.generate(token_ids=[1, 2], max_tokens=1, routed_experts=True)
    assert answer.routed_experts.shape == (2, 2, 3)
    assert_close(torch.from_numpy(mixed.output), model.model.layers[2].mlp(hidden[None])[0])


@every_family
def test_int8_stays_close_and_keeps_its_bits_in_a_crowd(checkpoints, family):
    (folder, model), text, requests = checkpoints(family), random_tokens(90), REQUESTS[5:8]
    truth, errors = oracle_logits(model, text), {}
    for quantize in "int8-experts", "int8":
        with local_server(folder, "portable", quantize=quantize, expert_actors=1) as server:
            (ours,) = server.logits([text], decoded=3)
            errors[quantize] = ((ours - truth).norm(dim=1) / truth.norm(dim=1)).median()
            if quantize == "int8":
                alone = [bits(server.generate(**request)) for request in requests]
    assert errors["int8-experts"] < errors["int8"] < 0.06
    crowded = {"expert_actors": 3, "step_tokens": 48}
    with local_server(folder, "portable", quantize="int8", **crowded) as server:
        assert [bits(answer) for answer in server.generate_all(requests)] == alone


@pytest.mark.triton
def test_int8_runs_on_triton(checkpoints):
    (folder, model), text = checkpoints("glm4_moe"), random_tokens(4)
    with local_server(folder, "triton", quantize="int8") as server:
        (ours,), truth = server.logits([text], decoded=1), oracle_logits(model, text)
    assert ((ours - truth).norm(dim=1) / truth.norm(dim=1)).median() < 0.06


def test_a_quantised_checkpoint_is_not_quantised_again(checkpoints):
    with (
        pytest.raises(MoerayError, match="already fp8"),
        local_server(checkpoints("fp8_mimo")[0], quantize="int8"),
    ):
        pass
