"""A real pool whose loads are slow, hang, fail or crash, and whose operator gives up."""

import os
import signal
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

from moeray import Client, MoerayError, Timeout, Unavailable
from tests.support.chaos import (
    PATIENCE,
    is_whole,
    logs_once,
    restore_two_halves,
    send,
    undisturbed_traffic,
)
from tests.support.requests import REQUESTS
from tests.support.served import serving, wait_until

pytestmark = pytest.mark.slow

STREAMS = REQUESTS[:2]
SKEWED = np.where(np.arange(8) == 3, 1000, np.ones((2, 8)))


class Disk:
    """Sets the faults of tests/support/faulty_disk."""

    def __init__(self, folder):
        self.folder = folder

    def set(self, fault, pid="all"):
        (self.folder / str(pid)).write_text(fault)

    def mend(self):
        for path in self.folder.iterdir():
            path.unlink()
        (self.folder / "reads").touch()

    def reads(self):
        return Counter(map(int, (self.folder / "reads").read_text().split()))


@pytest.fixture(scope="module")
def disk(tmp_path_factory):
    return Disk(tmp_path_factory.mktemp("disk"))


@pytest.fixture(scope="module")
def running(folder, disk):
    paths = [str(Path(__file__).parents[1] / "support" / "faulty_disk"), os.getenv("PYTHONPATH")]
    variables = {"PYTHONPATH": os.pathsep.join(filter(None, paths)), "FAULTY_DISK": disk.folder}
    flags = "--no-share-experts", "--no-rebalance", "--failover-timeout", 4
    with serving(folder, *flags, env=os.environ | variables) as server:
        yield server
        assert server.stop() == ""
        assert "Traceback" not in server.log()


@pytest.fixture
def pool(running, disk):
    """Two actors, with one copy of each expert."""
    disk.mend()
    wait_until(lambda: is_whole(running), PATIENCE)
    restore_two_halves(running)
    disk.mend()
    return running


@contextmanager
def no_read_in_vain(pool, disk):
    """Every expert that is begun in here is put to use, so no abandoned load has run on."""
    reads, moves = disk.reads().total(), pool.client.status().moves
    yield
    assert disk.reads().total() - reads == pool.client.status().moves - moves


def test_a_slow_start_and_a_slow_load_outlast_the_timeout(pool, disk):
    pool.client.scale(1)
    (actor,) = pool.client.status().actors
    with undisturbed_traffic(pool, STREAMS):
        disk.mend()
        disk.set("slow")
        send(actor.pid, signal.SIGKILL)
        wait_until(lambda: disk.reads().total() == 16 and is_whole(pool), PATIENCE)


def test_a_load_that_hangs_times_out_and_its_actor_is_replaced(pool, disk):
    pool.client.scale(1)
    disk.set("hang")
    with logs_once(pool, r"WARNING Actor \d+ .* is lost: it read no expert for 15 s"):
        send(pool.client.status().actors[0].pid, signal.SIGKILL)
        with pytest.raises(Unavailable, match="over 4 s, with no progress"):
            pool.client.generate("Hi there", max_tokens=9)
        assert pool.http.get("/health").status_code == 503
    disk.mend()
    wait_until(lambda: is_whole(pool), PATIENCE)
    assert pool.client.generate("Hi there", max_tokens=9).token_ids


def test_a_crash_loop_times_out(pool, disk):
    pool.client.scale(1)
    disk.set("crash")
    send(pool.client.status().actors[0].pid, signal.SIGKILL)
    with pytest.raises(Unavailable, match="with no progress"):
        pool.client.generate("Hi there", max_tokens=9)


def test_when_one_store_fails_to_load_the_others_stop(pool, disk):
    pool.client.scale(3)
    leaving, failing, _ = pool.client.status().actors
    disk.mend()
    disk.set("hang")
    line = rf"WARNING The order to drain actor {leaving.id} failed: .*disk has failed"
    with logs_once(pool, line), ThreadPoolExecutor() as threads:
        order = threads.submit(pool.client.drain, leaving.id)
        wait_until(lambda: len(disk.reads()) == 2)
        disk.set("fail", failing.pid)
        with pytest.raises(MoerayError, match="The disk has failed"):
            order.result()
    pool.client.rebalance(dry_run=True)  # a load that still hangs holds up no other order
    assert [actor.state for actor in pool.client.status().actors] == ["ready"] * 3
    with no_read_in_vain(pool, disk):
        disk.set("none", failing.pid)
        disk.set("none")
        pool.client.drain(leaving.id)


@pytest.mark.parametrize("order", ["scale", "drain", "rebalance"])
def test_an_order_whose_client_leaves_is_abandoned(pool, disk, order):
    before = pool.client.status()
    argument = {"scale": 3, "drain": before.actors[0].id, "rebalance": SKEWED}[order]
    disk.set("hang")
    with (
        logs_once(pool, rf"WARNING The order to {order}.* is abandoned: its client has left"),
        Client(pool.address, timeout=3) as impatient,
        pytest.raises(Timeout),
    ):
        getattr(impatient, order)(argument)
    with no_read_in_vain(pool, disk):
        disk.set("none")
        pool.client.rebalance(dry_run=True)
        after = pool.client.status()
        pool.client.rebalance(SKEWED)  # its loads queue behind whatever is left of the order's
    assert [(a.id, a.state) for a in after.actors] == [(a.id, "ready") for a in before.actors]
    assert (after.wanted_actors, after.rebalances) == (2, before.rebalances)
