"""Starts a private Ray that keeps to this machine, or joins a cluster.

Ray reads some of these variables as it is imported, so it is imported only after they are set.
"""

import logging
import os
import secrets
import shutil
import site
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from platformdirs import user_cache_dir

from expert_actors.ray_internals import (
    end_daemons_at_once,
    hide_command_line,
    init_local_ray,
    leave_out_monitors,
    silence_driver,
)
from moeray.errors import MoerayError, StartupError
from moeray.machine import total_memory
from moeray.text.request import MAX_MESSAGE_BYTES
from router_service.launch.children import killing_new_descendants
from router_service.launch.logs import FOLDER_VARIABLE, PIPE_VARIABLE, relayed_to_stderr
from router_service.launch.ports import Ports
from router_service.launch.ray_workarounds import PUBLIC_ADDRESS_VARIABLE, quoted_interpreter
from router_service.launch.signals import STOP_FILE_VARIABLE, stop_signals_blocked
from router_service.launch.worker_setup import RAY_VARIABLES, worker_variables
from router_service.settings import Settings

_OBJECT_STORE_BYTES = 1 << 30
_LONGEST_TEMP_PATH = 24  # Ray puts sockets some 80 bytes deeper, and their paths end at 107
_HUB_PATHS = {"HF_HOME", "HF_HUB_CACHE", "HF_TOKEN_PATH"}

_PRIVATE = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this keeps Ray on 127.0.0.1
    "RAY_AUTH_MODE": "token",
    "RAY_worker_niceness": "0",  # by default any other program would come before the model
    # Each of these would start processes or reports that nothing here uses.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_num_workers_soft_limit": "0",
    "RAY_enable_metrics_collection": "0",
}


def serve_variables(ports: Ports) -> dict[str, str]:
    """Makes the router's replica listen on our ports itself, with no proxy in between."""
    variables = {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
        "RAY_SERVE_RUN_ROUTER_IN_SEPARATE_LOOP": "1",  # the launcher has no loop for its handle
        "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # at its default it takes 4% of a core
        "RAY_SERVE_PORT_QUARANTINE_S": "0",
        "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",
        "RAY_SERVE_GRPC_MAX_MESSAGE_SIZE": str(MAX_MESSAGE_BYTES),
        PUBLIC_ADDRESS_VARIABLE: ports.grpc_address,
    }
    for protocol, port in ("GRPC", ports.grpc), ("HTTP", ports.http):
        variables[f"RAY_SERVE_DIRECT_INGRESS_MIN_{protocol}_PORT"] = str(port)
        variables[f"RAY_SERVE_DIRECT_INGRESS_MAX_{protocol}_PORT"] = str(port + 1)
    return variables


@contextmanager
def ray_runtime(settings: Settings, ports: Ports) -> Iterator[Path | None]:
    """Connects to Ray, once in a process's life. Yields the folder of a private Ray's logs."""
    os.environ.update(serve_variables(ports) | RAY_VARIABLES)
    with _temporary_folder() as folder, relayed_to_stderr(folder) as pipe:
        variables = serve_variables(ports) | worker_variables(settings.log_level)
        variables[PIPE_VARIABLE] = str(pipe)
        options = {
            "log_to_driver": False,
            "logging_level": logging.CRITICAL,
            "runtime_env": {"env_vars": variables, **quoted_interpreter()},
        }
        address = settings.ray_address
        with _cluster(address, options) if address else _private_ray(folder, options) as logs:
            silence_driver()
            yield logs


@contextmanager
def _temporary_folder() -> Iterator[Path]:
    parent = None if len(os.fsencode(tempfile.gettempdir())) <= _LONGEST_TEMP_PATH else "/tmp"
    with tempfile.TemporaryDirectory("", "moeray-", parent, ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def _cluster(address: str, options: dict[str, Any]) -> Iterator[None]:
    import ray

    hide_command_line()
    try:
        ray.init(address, **options)
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise StartupError(f"Cannot join the Ray cluster at {address}: {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _private_ray(home: Path, options: dict[str, Any]) -> Iterator[Path]:
    logs = home / "session_latest" / "logs"
    keep_ray_private(home)
    os.environ[STOP_FILE_VARIABLE] = str(home / "stopping")
    os.environ[FOLDER_VARIABLE] = str(logs)
    import ray

    leave_out_monitors()
    end_daemons_at_once()
    with killing_new_descendants():  # a raylet's workers and agents would outlive it
        try:
            _start(home, options)
            yield logs
        except Exception as error:
            if type(error) is MoerayError or not isinstance(error, MoerayError):  # cause unknown
                with suppress(OSError):  # there are none yet, or there is no room for them
                    error.add_note(f"The logs are kept in {_keep(logs)}.")
            raise
        finally:
            ray.shutdown()


def _start(home: Path, options: dict[str, Any]) -> None:
    try:
        with stop_signals_blocked():
            init_local_ray(
                home,
                include_dashboard=False,
                object_store_memory=_OBJECT_STORE_BYTES,
                # Ray would count the whole store as used, and refuse to start in what is left.
                memory=total_memory(),
                **options,
            )
    except Exception as error:
        raise MoerayError(f"Ray did not start: {error}") from None


def keep_ray_private(home: Path) -> None:
    """Gives Ray's processes a `home` and variables that keep them from contacting other machines.

    Ray asks cloud metadata services where it is, unless a file in its home says so.
    """
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    (home / "token").write_text(secrets.token_hex(32))
    os.environ.pop("RAY_AUTH_TOKEN", None)
    os.environ.update(
        _PRIVATE | RAY_VARIABLES,
        RAY_AUTH_TOKEN_PATH=str(home / "token"),
        # These have defaults under the real home.
        XDG_CACHE_HOME=user_cache_dir(),
        PYTHONUSERBASE=site.getuserbase(),
    )
    for name in _HUB_PATHS & os.environ.keys():  # the hub's library would expand ~ too late
        os.environ[name] = str(Path(os.environ[name]).expanduser())
    os.environ["HOME"] = str(home)


def _keep(logs: Path) -> Path:
    """Copies them to the user's cache, or to a temporary folder if that cannot be written."""
    logs = logs.resolve(strict=True)
    kept = Path(user_cache_dir("moeray"), "logs-of-last-failure")
    shutil.rmtree(kept, ignore_errors=True)
    try:
        kept.mkdir(0o700, parents=True)
    except OSError:
        kept = Path(tempfile.mkdtemp(prefix="moeray-logs-"))
    return Path(shutil.copytree(logs, kept, dirs_exist_ok=True))
