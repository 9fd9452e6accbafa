"""A short run of benchmarks/chaos.py's faults, on the tiny model."""

import pytest

from tests.support.chaos import footprint, run_chaos, undisturbed_traffic
from tests.support.requests import REQUESTS
from tests.support.served import serving

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("flags", "faults"),
    [
        (["--link", "auto", "--no-share-experts", "--expert-replicas", 2], 8),
        (["--link", "object-store"], 5),
    ],
    ids=["shared-memory", "object-store"],
)
def test_no_request_fails_no_bit_changes_and_nothing_grows(folder, flags, faults):
    with serving(folder, "--expert-actors", 3, *flags) as server:
        with undisturbed_traffic(server, REQUESTS[8:]):
            before = footprint(server)
            done = run_chaos(server, faults, seed=1)
            server.client.scale(3)
            after = footprint(server)
        assert server.stop() == ""
    assert "Traceback" not in server.log()
    assert done["hits"] >= (done["kill"] + done["freeze"] + done["hang"]) / 2
    for name in "link buffers", "stores", "processes":
        assert after[name] <= before[name], name
    for name in "descriptors", "private MiB":
        assert after[name] <= 1.1 * before[name], name
    # The plan may now have other replicas. A tiny expert's slot ends partway through a page.
    assert after["placed MiB"] <= after["stored MiB"] <= 1.1 * after["placed MiB"] + 0.05
