"""`LLM` beside `moeray serve`: the time until each is ready, its memory, and the usual workloads.

    python -m benchmarks.offline [ROUNDS]

Each has a new process and the machine to itself. The time counts from the start of that process.
"""

import asyncio
import json
import subprocess
import sys
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import psutil

from benchmarks.peers import gibibytes, run_workloads, started
from benchmarks.reporting import spread
from moeray.settings import DEFAULT_MODEL
from router_service.bench.targets import Timing, connect
from router_service.bench.workloads import prose_tokens

CHILD = """
import sys
from moeray import LLM
llm = LLM(quantize=sys.argv[1] or None, speculation=False, prefix_cache=False)
print(flush=True)
input()
from benchmarks.offline import report_on
report_on(llm)
"""


class LLMTarget:
    """An `LLM` under measurement, with a thread for each stream."""

    def __init__(self, llm):
        self._llm, self._threads = llm, ThreadPoolExecutor(64)

    async def complete(self, prompt, max_tokens):
        def stream():
            deltas = self._llm.stream(prompt, max_tokens=max_tokens, ignore_eos=True, temperature=0)
            times = [time.perf_counter() for _ in deltas]
            return Timing(times[0], times[-1], len(times))

        return await asyncio.wrap_future(self._threads.submit(stream))

    async def close(self):
        self._llm.close()


def report_on(llm):
    figures = defaultdict(list)
    asyncio.run(run_workloads(LLMTarget(llm), prose_tokens(DEFAULT_MODEL), figures))
    print(json.dumps(figures))


def measure_llm(quantize, figures):
    start, pipes = time.perf_counter(), {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with psutil.Popen([sys.executable, "-c", CHILD, quantize], **pipes) as child:
        child.stdout.readline()
        figures["ready, s"].append(time.perf_counter() - start)
        figures["GiB when ready"].append(gibibytes(child))
        for name, runs in json.loads(child.communicate(b"\n")[0]).items():
            figures[name] += runs


def measure_server(quantize, figures):
    command = f"'{sys.executable}' -m router_service serve --grpc-port 0 --http-port $PORT"
    command += " --no-speculation --no-prefix-cache"
    if quantize:
        command += f" --quantize {quantize}"
    prose, start = prose_tokens(DEFAULT_MODEL), time.perf_counter()
    with started(command) as (url, process):
        figures["ready, s"].append(time.perf_counter() - start)
        figures["GiB when ready"].append(gibibytes(process))
        asyncio.run(run_workloads(connect(url), prose, figures))


def main(rounds=5):
    results = defaultdict(lambda: defaultdict(list))
    for _ in range(int(rounds)):
        for quantize in "int8", "":
            measure_llm(quantize, results[f"LLM, {quantize or 'bfloat16'}"])
            measure_server(quantize, results[f"server, {quantize or 'bfloat16'}"])
    for name, figures in results.items():
        print(name, *(f"{figure} {spread(runs)}" for figure, runs in figures.items()), sep=" | ")


if __name__ == "__main__":
    main(*sys.argv[1:])
