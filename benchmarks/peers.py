"""Starts servers in turn, and runs the standard workloads on each while it has the machine alone.

    python -m benchmarks.peers ROUNDS PLOT.png 'NAME=COMMAND' ...

Each command must serve OpenAI's API and /health on 127.0.0.1, at the port in $PORT.
"""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import time
from collections import defaultdict
from contextlib import contextmanager, suppress
from itertools import tee
from statistics import median

import httpx
import psutil
from matplotlib import pyplot

from benchmarks.reporting import spread
from moeray.settings import DEFAULT_MODEL
from router_service.bench.targets import connect
from router_service.bench.workloads import WARM_UP, WORKLOADS, measure, prose_tokens

REPEATS = {"single": 3}  # it is short, and the noisiest


@contextmanager
def started(command):
    """Yields its URL and its process, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, variables = f"http://127.0.0.1:{port}", os.environ | {"PORT": str(port)}
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        psutil.Popen(["bash", "-c", f"exec {command}"], env=variables, **quiet) as server,
        httpx.Client(trust_env=False, timeout=None) as http,
    ):
        try:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    if http.get(f"{url}/health").is_success:
                        break
                time.sleep(0.1)
            assert server.poll() is None, f"It did not start: {command}"
            yield url, server
        finally:
            with suppress(psutil.NoSuchProcess):
                server.send_signal(signal.SIGTERM)


async def run_workloads(target, prose, figures):
    await measure(target, WARM_UP, prose)
    for name, workload in WORKLOADS.items():
        rates = [await measure(target, workload, prose) for _ in range(REPEATS.get(name, 1))]
        figures[name].append(median(rates))
    await target.close()


def gibibytes(server):
    processes = server, *server.children(recursive=True)
    return sum(process.memory_full_info().pss for process in processes) / 2**30


def plot(results, path):
    figure, panes = pyplot.subplots(1, 3, figsize=(11, 2.6), sharey=True, layout="constrained")
    colours = ["C0" if "moeray" in server else "0.7" for server in results]
    for pane, name in zip(panes, WORKLOADS, strict=True):
        rates = [median(figures[name]) for figures in results.values()]
        pane.bar_label(pane.barh(list(results), rates, color=colours), fmt="%.3g", padding=2)
        pane.set(title=name, xlabel="tokens a second", xmargin=0.12)
    panes[0].invert_yaxis()
    figure.savefig(path, dpi=80)


def main(rounds, path, *servers):
    commands = dict(server.split("=", 1) for server in servers)
    results = {server: defaultdict(list) for server in commands}
    supplies = dict(zip(commands, tee(prose_tokens(DEFAULT_MODEL), len(commands)), strict=True))
    for _ in range(int(rounds)):
        for server, figures in results.items():
            start = time.perf_counter()
            with started(commands[server]) as (url, process):
                figures["ready, s"].append(time.perf_counter() - start)
                figures["GiB when ready"].append(gibibytes(process))
                asyncio.run(run_workloads(connect(url), supplies[server], figures))
                figures["GiB after"].append(gibibytes(process))
            cells = (f"{name} {spread(runs)}" for name, runs in figures.items())
            print(server, *cells, sep=" | ", flush=True)
    plot(results, path)


if __name__ == "__main__":
    main(*sys.argv[1:])
