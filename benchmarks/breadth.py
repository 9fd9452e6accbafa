"""Workloads that nothing was tuned for, and what some choices change.

    python -m benchmarks.breadth [PART ...]

The parts are streams, layers, speculation, choices and protocols. The default is all. MOERAY_*
variables apply.
"""

import asyncio
import inspect
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice, pairwise
from pydoc_data.topics import topics
from statistics import median

import numpy as np

from benchmarks.reporting import chosen, spread
from moeray.settings import DEFAULT_MODEL
from router_service.bench.targets import connect
from router_service.bench.workloads import WORKLOADS, Workload, measure, prose_tokens
from tests.support.served import serving

PASSAGE = " ".join(topics["while"].split())
CODE = inspect.getsource(prose_tokens)
ASKS = {
    "quoting": f"Repeat this text exactly.\n\n{PASSAGE}",
    "editing": f"Rename `tokenizer` to `name` in this code, and print all of it.\n\n{CODE}",
    "a story": "Write a story about a lighthouse keeper.",
    "an explanation": "Explain how vaccines work.",
}
CHOICES = "--expert-actors 1", "--no-share-experts", "--link object-store", "--micro-batches 2"
prose = prose_tokens(DEFAULT_MODEL)


def rate(address, workload):
    async def run():
        target = connect(address)
        try:
            return await measure(target, workload, prose)
        finally:
            await target.close()

    return asyncio.run(run())


def compare(name, address, usual):
    ratios = {
        workload: spread([rate(address, shape) / rate(usual, shape) for _ in range(3)])
        for workload, shape in WORKLOADS.items()
    }
    print(name, ratios, flush=True)


def gaps(pieces):
    return [b - a for a, b in pairwise(time.perf_counter() for _ in pieces)]


def streams():
    with serving(DEFAULT_MODEL, "--no-speculation", "--max-running", 128) as server:
        for workload in [
            *(Workload(count, 8, 32, "output") for count in (1, 4, 64, 128)),
            Workload(1, 8, 1, "prompt"),
            Workload(1, 8192, 1, "prompt"),
            Workload(1, 8192, 32, "decode"),
        ]:
            print(f"{workload}: {rate(server.address, workload):.0f} tokens/s")
        with ThreadPoolExecutor() as threads:
            waits = threads.submit(gaps, server.client.stream("Hi", max_tokens=60, ignore_eos=True))
            time.sleep(0.5)
            server.client.generate(list(islice(prose, 1024)), max_tokens=1)
            print(f"Longest gap beside a 1,024-token prompt: {max(waits.result()):.2f} s")


def layers():
    with serving(DEFAULT_MODEL) as server:
        for rows in 1, 16, 256, 4096:
            x = np.random.default_rng(0).standard_normal((rows, 1024), np.float32)
            calls = (server.client.forward(n % 24, x) for n in range(max(5, 200 // rows)))
            print(f"Forward of {rows} rows: {1e3 * median(gaps(calls)):.1f} ms")
        for clients in 1, 16:
            with ThreadPoolExecutor(clients) as threads:
                start = time.perf_counter()
                list(threads.map(lambda n: server.client.forward(0, x[n : n + 1]), range(2000)))
            print(
                f"{clients} clients of one row: {2000 / (time.perf_counter() - start):.0f} calls/s"
            )


def speculation():
    def decode(server, ask):
        waits = gaps(server.client.stream([{"role": "user", "content": ask}], max_tokens=128))
        return len(waits) / sum(waits)

    with serving(DEFAULT_MODEL, "--no-speculation") as off, serving(DEFAULT_MODEL) as on:
        for name, ask in ASKS.items():
            ratios = [decode(on, ask) / decode(off, ask) for _ in range(7)]
            print(f"{name}: {spread(ratios)}")


def choices():
    flags = DEFAULT_MODEL, "--no-speculation", "--kv-cache-gib", 1
    with serving(*flags) as usual:
        for choice in CHOICES:
            with serving(*flags, *choice.split()) as other:
                compare(choice, other.address, usual.address)


def protocols():
    with serving(DEFAULT_MODEL, "--no-speculation") as server:
        compare("gRPC over HTTP", server.address, server.url)


if __name__ == "__main__":
    for part in chosen(streams, layers, speculation, choices, protocols):
        part()
