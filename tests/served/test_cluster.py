"""`--ray-address`, against a cluster of two Ray nodes that the test starts on this machine."""

import os
import signal
import subprocess
import sys
import tempfile

import psutil
import pytest

from moeray import Client
from tests.support.local import bits, local_server
from tests.support.served import is_alive, serving, wait_until

pytestmark = pytest.mark.slow

CLUSTER = """
import pathlib, sys
from router_service.launch.ray_runtime import keep_ray_private
keep_ray_private(pathlib.Path(sys.argv[1]))
from ray.cluster_utils import Cluster

node = {"num_cpus": 1, "object_store_memory": 200 << 20}
cluster = Cluster(True, head_node_args=node | {"include_dashboard": False})
try:
    cluster.add_node(**node)
    print(cluster.address, flush=True)
    for _ in sys.stdin:
        print([job["Entrypoint"] for job in cluster.global_state.job_table()], flush=True)
finally:
    cluster.shutdown()
"""


@pytest.fixture(scope="module")
def cluster():
    with tempfile.TemporaryDirectory() as home:
        command = [sys.executable, "-c", CLUSTER, home]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(
            command, text=True, env=os.environ | {"RAY_TMPDIR": home}, **pipes
        ) as process:
            variables = {
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN_PATH": f"{home}/token",
                "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            }
            address = process.stdout.readline().strip()
            assert address, "The cluster did not start."
            yield process, address, os.environ | variables


def test_actors_spread_over_nodes_and_leave_the_cluster_running(checkpoints, cluster):
    (process, address, variables), (folder, _) = cluster, checkpoints("glm4_moe")
    options = {"max_tokens": 20, "logprobs": 1, "ignore_eos": True}
    with local_server(folder) as local:
        expected = bits(local.generate(text="Hello" * 50, **options))
    with serving(
        folder, "--ray-address", address, "--admin-key", "s3cret", env=variables
    ) as server:
        assert bits(server.client.generate("Hello" * 50, **options)) == expected
        with Client(server.address, admin_key="s3cret") as client:
            actors = client.status().actors
        held = sorted((actor.link, actor.experts) for actor in actors)
        assert held == [("object-store", 8), ("shared-memory", 8)]
        workers = [psutil.Process(actor.pid) for actor in actors]
        assert server.stop() == ""
    wait_until(lambda: not any(map(is_alive, workers)))
    assert process.poll() is None
    process.stdin.write("\n")
    process.stdin.flush()
    assert process.stdout.readline() == "['moeray']\n", "The cluster's jobs show a command line."


def test_actors_end_by_themselves_when_the_command_is_killed(folder, cluster):
    _, address, variables = cluster
    with serving(folder, "--ray-address", address, "--expert-actors", 1, env=variables) as server:
        (actor,) = [psutil.Process(actor.pid) for actor in server.client.status().actors]
        server.stop(signal.SIGKILL)
    wait_until(lambda: not is_alive(actor))
