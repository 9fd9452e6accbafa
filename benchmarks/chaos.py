"""Kills, freezes, scales and rebalances Granite's pool under eight streams.

    python -m benchmarks.chaos FAULTS SEED [flags for moeray serve]

Any failed request or changed bit ends it with an error.
"""

import sys
import time

from benchmarks.prompts import requests
from moeray.settings import DEFAULT_MODEL
from tests.support.chaos import footprint, run_chaos, undisturbed_traffic
from tests.support.served import serving


def main(faults, seed, *flags):
    with serving(DEFAULT_MODEL, "--expert-actors", 3, *flags) as server:
        with undisturbed_traffic(server, requests(8, prompt_tokens=8, max_tokens=24)) as traffic:
            before, start = footprint(server), time.monotonic()

            def log(kind):
                print(f"{time.monotonic() - start:5.0f} s  {kind}", file=sys.stderr)

            done = run_chaos(server, int(faults), int(seed), log=log)
            server.client.scale(3)
            after = footprint(server)
        print(f"{dict(done)}: {traffic.answers} answers, all with the same bits")
        for name in before:
            print(f"{name}: {before[name]:.0f} -> {after[name]:.0f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
