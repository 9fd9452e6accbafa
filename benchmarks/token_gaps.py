"""How much a fault or a change adds to the longest gap between Granite's tokens.

python -m benchmarks.token_gaps [STREAMS]
"""

import signal
import sys
import threading
import time
from contextlib import contextmanager

import numpy as np

from benchmarks.prompts import requests
from moeray.settings import DEFAULT_MODEL
from tests.support.chaos import PATIENCE, is_whole, send
from tests.support.served import serving, wait_until


@contextmanager
def longest_gap(server, streams):
    """Runs streams through the block, and leaves their longest gap in the list that it yields."""
    times, result, stop = [[] for _ in streams], [], threading.Event()

    def read(request, arrivals):
        for _ in server.client.stream(request["token_ids"], ignore_eos=True):
            arrivals.append(time.monotonic())
            if stop.is_set():
                return

    threads = [
        threading.Thread(target=read, args=pair) for pair in zip(streams, times, strict=True)
    ]
    for thread in threads:
        thread.start()
    wait_until(lambda: min(map(len, times)) > 3)
    starts = [len(arrivals) - 1 for arrivals in times]
    try:
        yield result
    finally:
        stop.set()
        for thread in threads:
            thread.join()
    result.append(
        max(np.diff(each[start:]).max() for each, start in zip(times, starts, strict=True))
    )


def kill(server):
    status = server.client.status()
    send(status.actors[0].pid, signal.SIGKILL)
    while server.client.status().restarts == status.restarts:
        time.sleep(0.5)
    server.client.scale(status.wanted_actors)  # returns when the replacement has its experts


def freeze(server):
    pid = server.client.status().actors[0].pid
    send(pid, signal.SIGSTOP)
    time.sleep(4)
    send(pid, signal.SIGCONT)
    time.sleep(1)
    wait_until(lambda: is_whole(server), PATIENCE)


def scale(server):
    server.client.scale(3)
    server.client.scale(2)


def rebalance(server):
    assert server.client.rebalance(np.random.default_rng(0).lognormal(0, 1, (24, 32))).moves


def main(count=8):
    streams = requests(int(count), prompt_tokens=16, max_tokens=0)
    for flags, events in [
        ([], [kill, freeze, scale]),
        (["--no-share-experts"], [rebalance, scale, kill]),
    ]:
        with serving(DEFAULT_MODEL, "--no-rebalance", *flags) as server:
            with longest_gap(server, streams) as calm:
                time.sleep(10)
            print(
                f"{' '.join(flags) or 'defaults'}: undisturbed {1e3 * calm[0]:.0f} ms", flush=True
            )
            for event in events:
                with longest_gap(server, streams) as gap:
                    event(server)
                print(f"  {event.__name__}: {1e3 * (gap[0] - calm[0]):+.0f} ms", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
