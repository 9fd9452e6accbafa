"""What micro-batches gain against stand-in actors that answer after a set time, as remote ones do.

    python -m benchmarks.overlap [MODEL]

The router is the real one, with every core. The stand-ins compute nothing, and return zeros.
"""

import os
import sys
import time
from itertools import islice
from statistics import median

from router_service.launch.worker_setup import LIBRARY_VARIABLES

os.environ.update(LIBRARY_VARIABLES)  # read as torch loads

import numpy as np

from expert_actors.links.interface import Reply
from moeray.engine.overlap import Overlap
from moeray.settings import DEFAULT_MODEL
from router_service.bench.workloads import prose_tokens
from tests.support.local import local_server

ROUNDS = 3
CASES = [  # streams, tokens in and out, and the stand-ins' latencies in ms
    (16, 128, 64, (1,)),
    (64, 8, 48, (1, 3, 6)),
]


class StandIn:
    name, latency, rows = "stand-in", 0.0, None

    def send(self, batch, groups):
        if StandIn.rows is None:
            StandIn.rows = np.zeros((1 << 13, batch.hidden.shape[1]), batch.hidden.dtype)
        self._count, self._due = len(groups.tokens), time.perf_counter() + StandIn.latency

    def receive(self, timeout):
        if (left := self._due - time.perf_counter()) > 0:
            time.sleep(left)
        return Reply(StandIn.rows[: self._count], StandIn.latency)


def main():
    model = sys.argv[1] if sys.argv[1:] else DEFAULT_MODEL
    prose = prose_tokens(model)
    with local_server(model, prefix_cache=False) as server:
        server.pool.open_link = lambda actor: StandIn()

        def rate(overlap, streams, prompt, answer):
            server.engine.core.runner.overlap = overlap
            options = {"max_tokens": answer, "ignore_eos": True}
            requests = [
                {"token_ids": list(islice(prose, prompt))} | options for _ in range(streams)
            ]
            start = time.perf_counter()
            answers = server.generate_all(requests)
            return sum(len(each.token_ids) for each in answers) / (time.perf_counter() - start)

        for *shape, latencies in CASES:
            for milliseconds in latencies:
                StandIn.latency, adaptive = milliseconds / 1000, Overlap(None)
                rounds = [[rate(o, *shape) for o in (Overlap(1), adaptive)] for _ in range(ROUNDS)]
                off, on = map(median, zip(*rounds, strict=True))
                print(
                    f"{shape}, {milliseconds} ms: {off:.0f} -> {on:.0f} tokens/s, {on / off:.2f}x"
                )


if __name__ == "__main__":
    main()
