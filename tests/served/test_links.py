"""The same bits through real actors, however many there are and however they are reached."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from expert_actors.links.interface import HopInput
from expert_actors.links.object_store import ObjectStoreLink, answer
from moeray.kernels.interface import Groups
from tests.support.local import bits, local_server
from tests.support.requests import REQUESTS
from tests.support.served import serving

pytestmark = pytest.mark.slow


def alone(folder):
    with local_server(folder, expert_actors=1) as server:
        return [bits(server.generate(**request)) for request in REQUESTS]


def all_at_once(server):
    def ask(request):
        options = dict(request)
        return bits(server.client.generate(options.pop("token_ids"), **options))

    with ThreadPoolExecutor(len(REQUESTS)) as threads:
        return list(threads.map(ask, REQUESTS))


def test_two_actors_that_share_their_experts(server, folder):
    assert all_at_once(server) == alone(folder)
    actors = server.client.status().actors
    assert [(actor.link, actor.experts) for actor in actors] == [("shared-memory", 16)] * 2


def test_pools_of_other_sizes_under_preemption(checkpoints):
    folder, _ = checkpoints("fp8_deepseek")
    expected, page_bytes = alone(folder), 3 * (6 + 35) * 64 * 2
    flags = "--expert-actors", 4, "--no-share-experts", "--kv-cache-gib", 12.5 * page_bytes / 2**30
    with serving(folder, *flags) as server:
        assert sum(actor.experts for actor in server.client.status().actors) == 16
        for actors in 4, 3, 1:
            server.client.scale(actors)
            assert all_at_once(server) == expected
        assert server.metrics()["moeray_num_preemptions_total",] > 0


def test_a_node_is_sent_only_the_rows_that_its_actors_need():
    def run(layer, rows, groups, out):
        seen.append((rows.tolist(), rows[groups.tokens].tolist()))
        return 0.0

    hidden, seen = np.arange(12, dtype=np.float32).reshape(6, 2), []
    shard = SimpleNamespace(run=run, row_type=hidden.dtype, spec=SimpleNamespace(hidden=2))
    actor = SimpleNamespace(run=SimpleNamespace(remote=lambda sent: answer(shard, sent, None)))
    parts = [Groups(np.int32([[0, 2]]), np.int32(tokens)) for tokens in ([4, 1], [1, 5])]
    batch = HopInput(0, hidden, [part.tokens for part in parts])
    for part in parts:
        ObjectStoreLink(actor).send(batch, part)
    assert seen == [(hidden[[1, 4, 5]].tolist(), hidden[part.tokens].tolist()) for part in parts]


def object_store_bytes(server):
    """The start of the file in which Ray's raylet keeps its objects."""
    (raylet,) = [process for process in server.processes() if process.name() == "raylet"]
    files = Path(f"/proc/{raylet.pid}/fd").iterdir()
    (store,) = [path for path in files if path.is_file() and "plasma" in path.readlink().name]
    with store.open("rb") as file:
        return file.read(32 << 20)


def test_large_batches_pass_through_rays_object_store(checkpoints):
    folder, _ = checkpoints("fp8_mimo")
    flags = "--expert-actors", 3, "--link", "object-store", "--no-share-experts"
    with serving(folder, *flags, "--step-tokens", 1000) as server:
        server.client.generate("a", max_tokens=5)
        idle = np.count_nonzero(np.frombuffer(object_store_bytes(server), np.uint8))
        server.client.generate("a" * 900, max_tokens=1)
        used = np.count_nonzero(np.frombuffer(object_store_bytes(server), np.uint8))
        assert used - idle > 0.9 * 900 * 75 * 2, "the prefill's hidden states were not stored"

        hidden = torch.randn(900, 75).bfloat16()
        server.client.forward(0, hidden.float())
        assert object_store_bytes(server).count(hidden.view(torch.int16).numpy().tobytes()) == 1

        assert all_at_once(server) == alone(folder)
        assert {actor.link for actor in server.client.status().actors} == {"object-store"}
