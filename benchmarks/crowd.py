"""256 clients on Granite, a third of which hang up, with the server's memory before and after.

python -m benchmarks.crowd [MINUTES [FLAGS]]
"""

import asyncio
import sys
import time

from moeray.engine.engine import IDLE_SECONDS
from moeray.settings import DEFAULT_MODEL
from tests.support.chaos import footprint
from tests.support.crowd import crowd
from tests.support.served import serving, wait_until


def report(server, label):
    wait_until(lambda: server.client.status().kv_cache_usage == 0, seconds=2)
    time.sleep(IDLE_SECONDS + 2)
    held = footprint(server)
    print(f"{label}: {held['private MiB']:.0f} MiB, {held['descriptors']} descriptors", flush=True)


minutes, *flags = sys.argv[1:] or [5]
with serving(DEFAULT_MODEL, *flags) as running:
    report(running, "At the start")
    report(
        running, f"{minutes} minutes {dict(asyncio.run(crowd(running, 256, 60 * float(minutes))))}"
    )
