"""What each of Ray's workers does first. This module must stay quick to import."""

import gc
import os

from expert_actors.ray_internals import SETUP_HOOK_VARIABLE, leave_out_proxy
from router_service.launch.logs import (
    FOLDER_VARIABLE,
    LEVEL_VARIABLE,
    PIPE_VARIABLE,
    configure_logging,
)
from router_service.launch.ray_workarounds import narrow_grpc_addresses, reuse_http_addresses
from router_service.launch.signals import end_worker_on_lone_sigterm

CONTROLLER_VARIABLE = "MOERAY_INTERNAL_CONTROLLER"  # set only for the launcher's Serve controller

# For every process that uses Ray, which reads them as it is imported.
RAY_VARIABLES = {
    "RAY_ENABLE_AUTO_CONNECT": "0",  # or a call without a connection would start a stock Ray
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would upload the current folder
    # gRPC reads this before `https_proxy` and `http_proxy`, which stay for downloads from the hub.
    "grpc_proxy": "",
}

# The libraries read these as they load.
LIBRARY_VARIABLES = {
    # OpenMP needs the system's libgomp. The slower fallback allows one caller, and gets one.
    "NUMBA_THREADING_LAYER_PRIORITY": "omp workqueue tbb",
    "OMP_NUM_THREADS": "1",  # torch does little but load weights
    # The router and the actors take turns on the same cores, so an idle thread must soon sleep.
    "GOMP_SPINCOUNT": "1000",
    "OMP_WAIT_POLICY": "active",  # or it spins only 100 times once two threads have had a team
    "KMP_BLOCKTIME": "0",  # LLVM's and Intel's OpenMP take no spin count, and must sleep at once
    # By default torch cuts a GPU's memory into blocks, and experts would leave a tenth unused.
    "PYTORCH_ALLOC_CONF": "expandable_segments:True",
}


def worker_variables(log_level: str) -> dict[str, str]:
    """The environment of the router and the pool, however they are deployed."""
    return {
        **RAY_VARIABLES,
        **LIBRARY_VARIABLES,
        SETUP_HOOK_VARIABLE: f"{__name__}.{set_up_worker.__name__}",
        LEVEL_VARIABLE: log_level,
    }


def set_up_worker() -> None:
    pipe, folder = os.environ.get(PIPE_VARIABLE), os.environ.get(FOLDER_VARIABLE)
    configure_logging(os.environ[LEVEL_VARIABLE], pipe, folder)
    end_worker_on_lone_sigterm()
    collect_garbage_rarely()
    narrow_grpc_addresses()
    reuse_http_addresses()
    if CONTROLLER_VARIABLE in os.environ:
        leave_out_proxy()


def collect_garbage_rarely() -> None:
    """By default the collector takes a fifth of the time that importing torch does."""
    gc.set_threshold(100_000)
