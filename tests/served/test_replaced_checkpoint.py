"""A real server, whose checkpoint is replaced before it loses its processes one by one."""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager, suppress

import httpx
import psutil
import pytest

from moeray import MoerayError, Unavailable
from tests.support.chaos import PATIENCE, is_whole, process_of
from tests.support.hosts import require_hosts
from tests.support.local import bits
from tests.support.served import is_alive, serving, wait_until
from tests.support.versions import rename_over, tuned

pytestmark = pytest.mark.slow

MESSAGES = [{"role": "user", "content": "Hi"}]

# The head computes nothing. The worker sees none of its processes, and has a copy of the model.
CLUSTER = """
import pathlib, subprocess, sys
from router_service.launch.ray_runtime import keep_ray_private
home, copy, served, worker_script = sys.argv[1:]
keep_ray_private(pathlib.Path(home))
from ray.cluster_utils import Cluster

small = {"object_store_memory": 200 << 20, "include_dashboard": False}
cluster = Cluster(True, head_node_args=small | {"num_cpus": 0})
start = [sys.executable, "-c", worker_script, cluster.address]
mounted = ["sh", "-c", 'mount --bind "$0" "$1" && shift && exec "$@"', copy, served, *start]
apart = ["unshare", "--map-root-user", "--pid", "--mount-proc", "--kill-child"]
worker = subprocess.Popen([*apart, *mounted], stdout=subprocess.DEVNULL)
try:
    while len(cluster.global_state.node_table()) < 2:
        try:
            sys.exit(worker.wait(0.2))
        except subprocess.TimeoutExpired:
            pass
    print(cluster.address, flush=True)
    sys.stdin.read()
finally:
    worker.kill()
    cluster.shutdown()
"""
# As `Cluster.add_node` does, which keeps to loopback.
WORKER = """
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

sizes = {"num_cpus": 1, "num_gpus": 0, "object_store_memory": 200 << 20}
ports = {"min_worker_port": 0, "max_worker_port": 0, "dashboard_agent_listen_port": 0}
node = Node(RayParams(gcs_address=sys.argv[1], no_monitor=True, **sizes, **ports), head=False)
signal.pause()
"""


def answer(server):
    return bits(server.client.generate(MESSAGES, max_tokens=9, logprobs=1, seed=1))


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
        chat = server.http.post("/v1/chat/completions", json={"messages": MESSAGES})
        for response in health(server), chat:
            assert (response.status_code, str(weights) in response.text) == (503, True)
        with pytest.raises(Unavailable, match=f"{weights} is not the file"):
            answer(server)

        rename_over(weights, first)
        wait_until(lambda: health(server).status_code == 200, PATIENCE)
        wait_until(lambda: answers_grpc(server), PATIENCE)
        assert answer(server) == expected


@contextmanager
def two_nodes(copy, served):
    """Yields the cluster's first process, its address, and the variables to join it with."""
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-c", CLUSTER, home, copy, served, WORKER]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen(command, env=os.environ | {"RAY_TMPDIR": home}, **pipes) as process:
            address = process.stdout.readline().strip()
            assert address, "The cluster did not start."
            variables = {
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": f"{home}/token",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            }
            yield psutil.Process(process.pid), address, os.environ | variables


def running(cluster, name):
    found = []
    for process in cluster.children(recursive=True):
        with suppress(psutil.Error):
            found += [process] if name in "".join(process.cmdline()[:1]) else []
    return found


def test_another_node_keeps_its_copy_through_the_loss_of_its_only_actor(folder, tmp_path):
    require_hosts()
    served, copy = (shutil.copytree(folder, tmp_path / name) for name in ("served", "copy"))
    weights, old = copy / "model.safetensors", tmp_path / "old.safetensors"
    flags = "--expert-actors", 1, "--failover-timeout", PATIENCE

    def lose_actor():
        (actor,) = running(cluster, "ExpertActor")
        actor.kill()
        wait_until(lambda: not is_alive(actor))

    with two_nodes(copy, served) as (cluster, address, variables):
        with serving(served, "--ray-address", address, *flags, env=variables) as server:
            expected, other = answer(server), tuned(weights)
            old.hardlink_to(weights)
            rename_over(weights, other)
            lose_actor()
            assert answer(server) == expected

            old.write_bytes(other)
            lose_actor()
            with pytest.raises(Unavailable, match=r"served/model\.safetensors is not the file"):
                answer(server)
            assert "model.safetensors" in health(server).text
            (keeper,) = running(cluster, "CheckpointKeeper")
        wait_until(lambda: not is_alive(keeper))
