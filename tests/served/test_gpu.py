"""Pools on GPUs. Without any, Ray is told that it has some, and the kernels are interpreted."""

import json
import os
import signal

import numpy as np
import pytest
import torch

from moeray import Refused
from router_service.cli.views import count_expert_tokens
from tests.support.local import bits, local_server
from tests.support.served import serving
from tests.support.tiny import oracle_routing

pytestmark = [pytest.mark.triton, pytest.mark.slow]

REQUEST = {"max_tokens": 2, "logprobs": 2, "ignore_eos": True}


def with_gpus(count):
    """How many there are, at most `count`, and the variables that make it so."""
    variables = os.environ | {"MOERAY_DEVICE": "auto"}
    if real := torch.cuda.device_count():
        visible = os.environ.get("CUDA_VISIBLE_DEVICES", ",".join(map(str, range(real)))).split(",")
        return min(real, count), variables | {"CUDA_VISIBLE_DEVICES": ",".join(visible[:count])}
    return count, variables | {"RAY_OVERRIDE_RESOURCES": json.dumps({"GPU": count})}


def test_actors_spread_over_gpus_and_keep_the_bits_through_a_kill_and_scaling(checkpoints):
    folder, _ = checkpoints("mxfp4_gpt_oss")
    with local_server(folder, "triton", expert_actors=1) as local:
        expected = bits(local.generate(token_ids=[1, 2, 3], **REQUEST))
    gpus, variables = with_gpus(2)
    with serving(folder, "--kv-cache-gib", 0.01, env=variables) as server:
        status = server.client.status()
        assert len({actor.device for actor in status.actors} - {"cpu"}) == gpus
        assert status.router_kernels == status.kernels
        assert status.kernels.startswith("triton/")
        assert status.same_bits

        os.kill(status.actors[0].pid, signal.SIGKILL)
        assert bits(server.client.generate([1, 2, 3], **REQUEST)) == expected
        server.client.scale(3)
        devices = [actor.device for actor in server.client.status().actors]
        assert len(set(devices) - {"cpu"}) == gpus
        with pytest.raises(Refused, match="No GPU is left"):
            server.client.scale(17)
        server.client.scale(1)
        assert bits(server.client.generate([1, 2, 3], **REQUEST)) == expected
        assert server.stop() == ""


def test_a_model_too_large_for_one_gpu_runs_beside_a_cpu_actor(checkpoints):
    folder, model = checkpoints("qwen3_moe")
    kv, router, expert = 2 * 2 * 36 * 64 * 4, 4 * 75 * (2 * 296 + 2 * 259), 3 * 75 * 37 * 4
    room = kv + router + 2 * 2.5 * expert  # each of two actors can hold one expert of a layer
    flags = (
        "--gpu-memory-gib",
        room / 2**30,
        "--kv-cache-gib",
        1.01 * kv / 2**30,
        "--dtype",
        "float32",
    )
    with serving(
        folder, "--cpu-actors", 1, "--no-rebalance", *flags, env=with_gpus(1)[1]
    ) as server:
        status = server.client.status()
        assert not status.same_bits
        assert [actor.device[:3] for actor in status.actors] == ["cpu", "gpu", "gpu"]
        assert [actor.experts for actor in status.actors] == [12, 2, 2]

        logits, routed = oracle_routing(model, [1, 2, 3])
        loads = count_expert_tokens(routed.numpy(), 8)
        server.client.rebalance(loads)
        answer = server.client.generate([1, 2, 3], max_tokens=1, logprobs=0)
        _, *on_gpu = server.client.status().actors
    assert sum(actor.rows for actor in on_gpu) == np.sort(loads)[:, -2:].sum() > loads[:, :2].sum()
    expected = logits[-1].log_softmax(-1).max().item()
    assert answer.logprobs[0].logprob == pytest.approx(expected, abs=1e-4)
