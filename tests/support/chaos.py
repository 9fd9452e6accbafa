"""Keeps streams running against a real server, and does things to its pool."""

import os
import re
import signal
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil

from moeray import Generation, MoerayError
from tests.support.local import bits
from tests.support.served import wait_until

PATIENCE = 120


class Traffic:
    """Repeats each request on a thread of its own, and checks each answer against the first."""

    def __init__(self, client, requests):
        self.failures, self.answers, self.gaps = [], 0, []  # a gap is (its end, its length)
        self._client = client
        self._expected = {}
        self._stopping = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=r) for r in enumerate(requests)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        wait_until(lambda: self.failures or len(self._expected) == len(self._threads), PATIENCE)
        return self

    def __exit__(self, *_):
        self._stopping.set()
        for thread in self._threads:
            thread.join()

    def _run(self, number, request):
        options = dict(request)
        prompt = options.pop("token_ids")
        while not self._stopping.is_set():
            pieces, previous = [], None
            try:
                for piece in self._client.stream(prompt, **options):
                    now = time.monotonic()
                    self.gaps += [(now, now - previous)] if previous else []
                    pieces, previous = [*pieces, piece], now
            except MoerayError as error:
                self.failures.append(repr(error))
                return
            answer = bits(Generation.join(pieces))
            self.answers += 1
            if self._expected.setdefault(number, answer) != answer:
                self.failures.append(f"The bits of request {number} changed.")


@contextmanager
def undisturbed_traffic(server, requests):
    with Traffic(server.client, requests) as traffic:
        yield traffic
    assert traffic.failures == []


@contextmanager
def logs_once(server, *patterns):
    """What happens in here writes exactly one line of the log for each pattern."""

    def counts():
        return [len(re.findall(pattern, server.log()[start:])) for pattern in patterns]

    start = len(server.log())
    yield
    with suppress(AssertionError):
        wait_until(lambda: all(counts()), PATIENCE)
    assert counts() == [1] * len(patterns), server.log()[start:]


def is_whole(server):
    status = server.client.status()
    ready = [actor.state == "ready" and actor.experts for actor in status.actors]
    return len(ready) == status.wanted_actors and all(ready) and status.fewest_replicas > 0


def restore_two_halves(server):
    """Make it two actors with half of the tiny model's experts each."""

    def halve():
        server.client.scale(2)
        server.client.rebalance(np.ones((2, 8)))
        return [actor.experts for actor in server.client.status().actors]

    if halve() != [8, 8]:  # on a busy machine one has seemed slower, which a new one cannot
        server.client.scale(1)
        assert halve() == [8, 8]


def process_of(server, name):
    (process,) = [each for each in server.processes() if name in "".join(each.cmdline()[:1])]
    return process


def failovers(server):
    return server.metrics()["moeray_failovers_total",]


def send(pid, number):
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def run_chaos(server, faults, seed, sizes=(2, 3, 4), log=lambda *_: None):
    """Returns how often each fault was done, and under "hits" how many caught a hop in flight."""
    random, done = np.random.default_rng(seed), Counter()
    kinds = ["kill", "freeze", "rebalance", "kill", "scale", "freeze", "rebalance", "freeze"]
    kinds += ["kill", "freeze", "rebalance", "hang"]
    for kind in random.permutation(np.resize(kinds, faults)).tolist():
        status, before = server.client.status(), failovers(server)
        serving = [actor for actor in status.actors if actor.state == "ready" and actor.experts]
        if kind == "scale":
            server.client.scale(random.choice([n for n in sizes if n != status.wanted_actors]))
        elif kind == "rebalance":
            server.client.rebalance(random.lognormal(0, 0.5, (status.layers, status.experts)))
        else:
            # Stopping it first makes the router's next hop the one that is in flight.
            victim = serving[random.integers(len(serving))]
            send(victim.pid, signal.SIGSTOP)
            time.sleep(0.3 if kind == "kill" else random.uniform(1.0, 2.5))
            if kind != "hang":
                send(victim.pid, signal.SIGKILL if kind == "kill" else signal.SIGCONT)
            time.sleep(0.3)
            done["hits"] += failovers(server) > before
        done[kind] += 1
        log(kind)
        if kind in ("kill", "hang"):
            wait_until(lambda n=status.restarts: server.client.status().restarts > n, PATIENCE)
        # Often the next fault comes while a replacement is still starting.
        if random.random() < 0.3 or len(serving) <= 2:
            wait_until(lambda: is_whole(server), PATIENCE)
    return done


def footprint(server):
    """What the server holds, once the pool has come to rest. Memory is in MiB."""
    status = server.client.status()
    server.client.rebalance(np.ones((status.layers, status.experts)))
    actors = {actor.pid: actor.experts for actor in server.client.status().actors}

    processes = []

    def is_at_rest():
        """No actor is on its way out, and no worker of Ray's is starting or idle."""
        processes[:] = server.processes()
        with suppress(psutil.NoSuchProcess):
            others = [process for process in processes if process.pid not in actors]
            workers = [each.name() for each in others if each.parent().name() == "raylet"]
            return all(re.match(r"ray::(?!IDLE|ExpertActor)", name) for name in workers)
        return False

    wait_until(is_at_rest, PATIENCE)
    shared, buffers, private = {}, set(), 0
    for process in processes:
        private += sum(mapping.anonymous for mapping in process.memory_maps())
        for path in Path(f"/proc/{process.pid}/fd").iterdir():
            with suppress(FileNotFoundError):
                if "moeray-experts" in path.readlink().name:
                    file, slots = path.stat(), status.layers * status.experts
                    slot_bytes = (file.st_size - (2 << 20)) // slots
                    shared[file.st_ino] = 512 * file.st_blocks, actors[process.pid] * slot_bytes
                elif "moeray-link" in path.readlink().name:
                    buffers.add(path.stat().st_ino)
    return {
        "processes": len(processes),
        "descriptors": sum(process.num_fds() for process in processes),
        "link buffers": len(buffers),
        "stores": len(shared),
        "placed MiB": sum(placed for _, placed in shared.values()) / 2**20,
        "stored MiB": sum(stored for stored, _ in shared.values()) / 2**20,
        "private MiB": private / 2**20,
    }
