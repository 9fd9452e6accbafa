"""`make gpu-check`: the Triton tests, then the speed of a MoE layer and of a server.

It needs no network and no checkpoint. Without a GPU it rehearses all this at tiny sizes in Triton's
interpreter, and its figures mean nothing.
"""

import os
import signal
import subprocess
import sys
import time
from importlib.util import find_spec

NEEDED = [
    *("fastapi", "grpc", "grpc_health", "grpc_reflection", "httpx", "hypothesis"),
    *("llguidance", "numba"),
    *("platformdirs", "prometheus_client", "psutil", "pydantic_settings", "pytest_timeout"),
    *("ray", "torch", "transformers", "triton", "typer"),
]
if missing := [name for name in NEEDED if not find_spec(name)]:
    sys.exit(f"{sys.executable} cannot import {', '.join(missing)}.")

import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read as Triton loads

from benchmarks.gpu.layers import REAL, compare_layers
from benchmarks.gpu.served import compare_servers
from moeray.machine import usable_cores

TEST_SECONDS = 240 if REAL else 420


def start_tests(*arguments):
    return subprocess.Popen([sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments])


def tests_pass():
    """They run side by side, because most of their time goes to compiling and starting."""
    workers = ["-n", str(min(usable_cores(), 8))] if find_spec("xdist") else []
    others = ["--ignore", "tests/served", "--ignore", "tests/kernels/test_gpu_binaries.py"]
    if not REAL:  # the interpreter would take ten minutes over them
        others += ["--ignore", "tests/model/test_families.py"]
    runs = [
        start_tests("-m", "triton", *workers, *others),
        start_tests("tests/served/test_gpu.py"),
    ]
    deadline = time.monotonic() + TEST_SECONDS
    for run in runs:
        try:
            run.wait(deadline - time.monotonic())
        except subprocess.TimeoutExpired:
            print(f"The tests have not finished in {TEST_SECONDS} s.")
            run.send_signal(signal.SIGINT)
            run.wait()
    return not any(run.returncode for run in runs)


start = time.monotonic()
print(torch.cuda.get_device_name() if REAL else "No GPU: this is a rehearsal.", flush=True)
passed = tests_pass()
compare_layers()
compare_servers()
print(f"The tests {'passed' if passed else 'FAILED'}. {time.monotonic() - start:.0f} s in all.")
sys.exit(not passed)
