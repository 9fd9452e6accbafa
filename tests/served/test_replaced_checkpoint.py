"""A real server, whose checkpoint is replaced before it loses its processes one by one."""

import shutil
from contextlib import suppress

import httpx
import psutil
import pytest

from moeray import MoerayError, Unavailable
from tests.support.chaos import PATIENCE, is_whole, process_of
from tests.support.local import bits
from tests.support.served import is_alive, serving, wait_until
from tests.support.versions import rename_over, tuned

pytestmark = pytest.mark.slow


def answer(server):
    messages = [{"role": "user", "content": "Hi"}]
    return bits(server.client.generate(messages, max_tokens=9, logprobs=1, seed=1))


def health(server):
    with suppress(httpx.TransportError):
        return server.http.get("/health")
    return httpx.Response(0)


def lose_router(server, status, *others):
    router = process_of(server, "ServeReplica")
    for process in router, *others:
        process.kill()
    wait_until(lambda: not is_alive(router))
    wait_until(lambda: health(server).status_code == status, PATIENCE)
    wait_until(lambda: answers_grpc(server), PATIENCE)


def answers_grpc(server):
    with suppress(MoerayError):
        return server.client.status()
    return False


def test_the_first_weights_go_on_serving_or_are_refused_by_name(folder, tmp_path):
    served = shutil.copytree(folder, tmp_path / "model")
    weights, old = served / "model.safetensors", tmp_path / "old.safetensors"
    first, other = weights.read_bytes(), tuned(weights)
    with serving(served, "--expert-actors", 1, "--no-share-experts", "--no-rebalance") as server:
        expected = answer(server)
        old.hardlink_to(weights)
        rename_over(weights, other)
        (served / "chat_template.jinja").write_text("Another template")
        (served / "generation_config.json").write_text('{"temperature": 1.9}')
        (served / "config.json").write_text("{")
        (served / "tokenizer.json").unlink()

        actor = psutil.Process(server.client.status().actors[0].pid)
        lose_router(server, 200, actor, process_of(server, "Supervisor"))
        server.client.scale(2)
        assert is_whole(server)
        assert answer(server) == expected

        old.write_bytes(other)  # in place, so the first weights are now only in memory
        assert answer(server) == expected
        lose_router(server, 503)
        assert str(weights) in health(server).text
        with pytest.raises(Unavailable, match=f"{weights} is not the file"):
            answer(server)

        rename_over(weights, first)
        wait_until(lambda: health(server).status_code == 200, PATIENCE)
        wait_until(lambda: answers_grpc(server), PATIENCE)
        assert answer(server) == expected
