"""Throughput before and after a rebalance, when one actor is slow.

    python -m benchmarks.slow_actor

The two actors are pinned to a core each, and a busy process takes half of the first one's.
"""

import os
import subprocess
import sys
import time

import psutil

from benchmarks.prompts import requests
from benchmarks.reporting import spread
from moeray.settings import DEFAULT_MODEL
from tests.support.served import serving


def prefill_rate(server, prompts):
    rates = []
    for request in prompts:
        start = time.perf_counter()
        server.client.generate(request["token_ids"], max_tokens=1)
        rates.append(len(request["token_ids"]) / (time.perf_counter() - start))
    return f"{spread(rates)} tokens/s"


def main():
    prompts, cores = requests(10, prompt_tokens=256, max_tokens=1), sorted(os.sched_getaffinity(0))
    with serving(DEFAULT_MODEL, "--no-share-experts", "--no-rebalance") as server:
        for actor, core in zip(server.client.status().actors, cores, strict=False):
            for thread in psutil.Process(actor.pid).threads():
                os.sched_setaffinity(thread.id, {core})
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as neighbour:
            try:
                os.sched_setaffinity(neighbour.pid, {cores[0]})
                print("before:", prefill_rate(server, prompts[:5]))
                print(server.client.rebalance())
                print("after:", prefill_rate(server, prompts[5:]))
            finally:
                neighbour.kill()


if __name__ == "__main__":
    main()
