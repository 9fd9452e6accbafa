"""Starting and stopping: what is refused, what is left behind, and what reaches the network."""

import ipaddress
import os
import re
import select
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import tempfile
import venv
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from platformdirs import user_cache_dir
from uv import find_uv_bin

from moeray.machine import kernel_cache
from router_service.launch.worker_setup import RAY_VARIABLES
from tests.support.hosts import CHECKOUT
from tests.support.isolated import UNSHARE, run_isolated
from tests.support.requirements import require_namespaces
from tests.support.served import FREE_PORTS, MOERAY, is_alive, moeray, serving, wait_until

pytestmark = pytest.mark.slow


def is_loopback(text):
    return ipaddress.ip_address(text.removeprefix("::ffff:")).is_loopback


@pytest.fixture
def scratch():
    """An empty home and temporary folder. Its path is short, for Ray's sockets."""
    with tempfile.TemporaryDirectory() as folder:
        variables = {"HOME": folder, "TMPDIR": folder, "XDG_CACHE_HOME": user_cache_dir()}
        yield Path(folder), os.environ | variables


def test_every_listener_is_on_loopback(server):
    connections = [each for process in server.processes() for each in process.net_connections()]
    listeners = [each.laddr for each in connections if each.status == psutil.CONN_LISTEN]
    assert len(listeners) > 10
    assert [address for address in listeners if not is_loopback(address.ip)] == []


def test_no_process_runs_that_nothing_uses(server):
    commands = " ".join(" ".join(process.cmdline()) for process in server.processes()[1:])
    assert "ray::ServeController" in commands
    assert re.findall(r"ProxyActor|monitor\.py|dashboard\.py", commands) == []


def test_generate_contacts_nothing_outside_and_leaves_nothing(checkpoints, scratch):
    require_namespaces()
    home, variables = scratch
    shared_memory = set(Path("/dev/shm").iterdir())
    command = *MOERAY, "generate", "Hi", "--model", checkpoints("olmoe")[0], "--max-tokens", 5
    assert run_isolated(*command, env=variables) == {"status": 0, "strays": 0, "left": []}
    assert list(home.iterdir()) == []
    assert set(Path("/dev/shm").iterdir()) <= shared_memory


def test_ctrl_c_stops_everything_quietly_on_the_chosen_host(checkpoints, scratch):
    (home, variables), (folder, _) = scratch, checkpoints("mixtral")
    with serving(folder, "--host", "127.0.0.2", env=variables, start_new_session=True) as server:
        assert server.address.startswith("127.0.0.2:")
        stream = server.client.stream("a", ignore_eos=True)
        next(stream)
        assert server.http.get("/health").status_code == 200  # leaves a connection open
        processes = server.processes()
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
        assert server.stop(signal.SIGINT) == ""
    assert server.process.returncode == 0
    assert list(filter(is_alive, processes)) == list(home.iterdir()) == []
    with socket.create_server(("127.0.0.2", int(server.url.rpartition(":")[2]))):
        pass  # the port is free again at once


@pytest.fixture
def awkward_launch(tmp_path):
    """`uv run`, of a virtual environment with a space in its path, from a folder of 600 MB."""
    environment = tmp_path / "my venv"
    venv.create(environment, symlinks=True)
    packages = Path(sysconfig.get_path("purelib"))
    outer = f"{CHECKOUT}\n{packages}\n"
    (environment / packages.relative_to(sys.prefix) / "outer.pth").write_text(outer)
    with (tmp_path / "large").open("wb") as large:
        large.truncate(600_000_000)
    uv_run = find_uv_bin(), "run", "--offline", "--no-cache", "--no-project", "--python"
    return [*uv_run, environment, "python", "-m", "router_service"]


def test_it_starts_in_awkward_surroundings_and_drains_when_every_process_gets_sigterm(
    long_folder, awkward_launch, scratch, tmp_path
):
    """The surroundings are `awkward_launch`, proxies, and a home that cannot be written."""
    temporary, _ = scratch
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        names = "http_proxy", "https_proxy", "all_proxy", "grpc_proxy", "HTTP_PROXY", "HTTPS_PROXY"
        variables = {
            name: value for name, value in os.environ.items() if name not in RAY_VARIABLES
        } | {
            **dict.fromkeys(names, f"http://127.0.0.1:{proxy.getsockname()[1]}"),
            **dict.fromkeys(["no_proxy", "NO_PROXY", "XDG_CACHE_HOME"], ""),
            "HOME": "/proc/no home",
            "TMPDIR": str(temporary),
            "MOERAY_KERNEL_CACHE": str(kernel_cache()),
        }
        with serving(long_folder, program=awkward_launch, env=variables, cwd=tmp_path) as server:
            actor = psutil.Process(server.client.status().actors[0].pid)
            assert "my venv" in actor.environ()["VIRTUAL_ENV"]
            actor.terminate()  # for it alone, which ends it
            wait_until(lambda: not is_alive(actor))
            wait_until(lambda: " WARNING Actor 0 " in server.log())

            stream = server.client.stream("a", max_tokens=3000, ignore_eos=True)
            next(stream)
            processes = server.processes()
            for process in processes:  # as systemd does; uv passes its own on, as a second one
                with suppress(psutil.NoSuchProcess):
                    process.terminate()
            assert len(list(stream)) == 2999
            assert (server.wait(), server.process.returncode) == ("", 0)
        assert select.select([proxy], [], [], 0)[0] == [], "Something called the proxy."
    assert list(filter(is_alive, processes)) == list(temporary.glob("moeray*")) == []


def test_sigterm_during_the_start_stops_everything(folder, scratch):
    home, variables = scratch
    with subprocess.Popen([*MOERAY, "serve", folder, *FREE_PORTS], env=variables) as process:
        children = psutil.Process(process.pid).children
        wait_until(lambda: any(child.name() == "raylet" for child in children()))
        processes = children(recursive=True)
        process.terminate()
    assert process.returncode == 0
    assert list(filter(is_alive, processes)) == list(home.iterdir()) == []


def test_the_command_ends_when_its_ray_does_and_keeps_the_logs(checkpoints, tmp_path):
    """It also starts under a temporary folder too deep for Ray's sockets, and without OpenMP."""
    variables = {
        "TMPDIR": str(tmp_path),
        "XDG_CACHE_HOME": str(tmp_path),
        "MOERAY_KERNEL_CACHE": str(kernel_cache()),
        "NUMBA_THREADING_LAYER": "workqueue",
    }
    with serving(checkpoints("qwen2_moe")[0], env=os.environ | variables) as server:
        assert len(server.client.generate("Hi" * 50, max_tokens=9, ignore_eos=True).token_ids) == 9
        processes = server.processes()
        # Even an actor that cannot end by itself must be gone when the command is.
        next(process for process in processes if "ExpertActor" in process.name()).suspend()
        next(process for process in processes if process.name() == "raylet").kill()
        printed = server.wait()
    assert (server.process.returncode, list(filter(is_alive, processes))) == (1, [])
    assert "has ended, and the server with it" in printed
    assert (tmp_path / "moeray/logs-of-last-failure/raylet.out").exists()


def refusal(*arguments):
    result = moeray(*arguments)
    assert (result.returncode, result.stdout) == (1, "")
    assert "Traceback" not in result.stderr
    return result.stderr.splitlines()[-1]


def test_a_taken_port_is_named(folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = refusal("serve", folder, "--grpc-port", 0, "--http-port", port)
    assert message == f"Error: Port {port} is taken. Choose another with --http-port."


def test_too_little_memory_is_found_before_any_weight_is_needed(folder, tmp_path):
    config = (folder / "config.json").read_text()
    (tmp_path / "config.json").write_text(config.replace('size": 37,', 'size": 3700000000,'))
    assert "Too little memory" in refusal("serve", tmp_path, *FREE_PORTS)


def test_a_memory_limit_that_is_too_low_for_ray_is_named(folder):
    """The limit is written where a container's would be, in a mount namespace."""
    require_namespaces()
    limit = """
        mount --types tmpfs none /sys/fs/cgroup && cd /sys/fs/cgroup && mkdir memory
        echo 1073741824 | tee memory.max >memory/memory.limit_in_bytes
        touch memory.stat memory/memory.stat
        cd - >/dev/null && exec "$@"
    """
    command = *UNSHARE, "--mount", "sh", "-c", limit, "sh", *MOERAY, "serve", folder, *FREE_PORTS
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.fullmatch(r"Error: Too little memory: .* and 1.0 GiB is available.\n", result.stderr)


def test_a_failure_inside_the_router_is_reported_by_its_cause(folder, tmp_path):
    broken = shutil.copytree(folder, tmp_path / "model")
    (broken / "tokenizer.json").write_text("{")
    assert f"The tokenizer in {broken} cannot be read" in refusal("serve", broken, *FREE_PORTS)
