"""A real pool that is broken, mended and changed under eight streams."""

import fcntl
import json
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from moeray import InvalidRequest, MoerayError, NotFound, Refused, Unavailable
from tests.support.chaos import (
    PATIENCE,
    failovers,
    is_whole,
    logs_once,
    process_of,
    restore_two_halves,
    send,
    undisturbed_traffic,
)
from tests.support.local import bits
from tests.support.prometheus import DASHBOARD, query, running_prometheus, scrapes
from tests.support.requests import REQUESTS
from tests.support.served import is_alive, moeray, serving, wait_until

pytestmark = pytest.mark.slow

STREAMS = REQUESTS[:8]
EVEN = np.ones((2, 8))


@pytest.fixture(scope="module")
def checkpoint(folder, tmp_path_factory):
    return shutil.copytree(folder, tmp_path_factory.mktemp("pool") / "model")


@pytest.fixture(scope="module")
def running(checkpoint):
    with serving(checkpoint, "--no-share-experts", "--no-rebalance") as server:
        yield server
        assert server.stop() == ""
        assert "Traceback" not in server.log()


@pytest.fixture
def pool(running):
    """Two actors, with one copy of each expert."""
    restore_two_halves(running)
    return running


def skewed():
    """All load on one expert, so that a plan must replicate it."""
    loads = EVEN.copy()
    loads[:, 3] = 1000
    return loads


def store_of(pid):
    files = Path(f"/proc/{pid}/fd").iterdir()
    return next(path for path in files if "moeray-experts" in str(path.resolve()))


def test_a_kill_without_a_replica_fails_no_request(pool):
    before = pool.client.status()
    actor = before.actors[0]
    lost = (
        rf"WARNING Actor {actor.id} \(pid {actor.pid} on {actor.node}, cpu\) is lost: its process"
    )
    replaced = rf"INFO Actor \d+ \(pid .*\) replaces actor {actor.id}\."
    with undisturbed_traffic(pool, STREAMS), logs_once(pool, lost, replaced, " is lost"):
        send(actor.pid, signal.SIGKILL)
        wait_until(lambda: pool.client.status().restarts > before.restarts)
        wait_until(lambda: is_whole(pool), PATIENCE)
    assert pool.client.status().actors[0].pid == before.actors[1].pid
    assert pool.metrics()["moeray_actor_restarts_total",] == before.restarts + 1


def test_a_frozen_actor_is_worked_around_and_spared_if_it_wakes(pool):
    before, failed = pool.client.status(), failovers(pool)
    actor = rf"Actor {before.actors[0].id} \(.*\)"
    lines = f"WARNING {actor} is late", f"INFO {actor} answers again"
    with undisturbed_traffic(pool, STREAMS) as traffic, logs_once(pool, *lines):
        send(before.actors[0].pid, signal.SIGSTOP)
        wait_until(lambda: pool.client.status().actors[1].experts == 16)
        answers = traffic.answers
        wait_until(lambda: traffic.answers > answers)
        assert pool.client.status().actors[0].state == "late"
        send(before.actors[0].pid, signal.SIGCONT)
        wait_until(lambda: is_whole(pool))
    assert pool.client.status().restarts == before.restarts
    assert failovers(pool) > failed


def test_tokens_flow_while_a_move_is_held_up(pool):
    first, second = (store_of(actor.pid) for actor in pool.client.status().actors)
    with undisturbed_traffic(pool, STREAMS) as traffic, ThreadPoolExecutor() as threads:
        with first.open() as one, second.open() as other:
            for store in one, other:
                fcntl.flock(store, fcntl.LOCK_EX)  # an actor waits for this before it loads
            move, answers = threads.submit(pool.client.rebalance, skewed()), traffic.answers
            wait_until(lambda: traffic.answers > answers + 24)
            assert not move.done()
        assert move.result().imbalance_after < 1.01 < 1.9 < move.result().imbalance_before
    assert pool.metrics()["moeray_expert_replicas", "3", "0"] == 2
    with logs_once(pool, r"INFO Rebalanced on request: loaded 0 experts, imbalance 1\.0"):
        assert pool.client.rebalance(skewed()).moves == 0


def test_scaling_and_draining_from_the_command_line(pool):
    lines = "INFO Scaled from 2 to 3 actors, on request", r"INFO Drained actor \d+ \(pid"
    with undisturbed_traffic(pool, STREAMS), logs_once(pool, *lines):
        assert moeray("scale", 3, "--server", pool.address).returncode == 0
        first, *others = pool.client.status().actors
        assert [actor.experts > 0 for actor in (first, *others)] == [True] * 3
        process, failed = psutil.Process(first.pid), failovers(pool)
        assert moeray("drain", first.id, "--server", pool.address).returncode == 0
        assert [actor.id for actor in pool.client.status().actors] == [a.id for a in others]
        wait_until(lambda: not is_alive(process))
    assert failovers(pool) == failed


def test_draining_a_frozen_actor_ends_it(server):
    """With a shared store there is nothing to move, so it leaves before it is seen to be late."""
    server.client.scale(3)
    actor = server.client.status().actors[-1]
    process = psutil.Process(actor.pid)
    process.suspend()
    server.client.drain(actor.id)
    wait_until(lambda: not is_alive(process))


def test_orders_that_cannot_be_met_change_nothing(pool):
    version = pool.client.status().placement_version
    with pytest.raises(InvalidRequest, match="from 1 to 1024 actors"):
        pool.client.scale(0)
    if psutil.virtual_memory().total < 200 << 30:
        with pytest.raises(Refused, match="Too little memory for 1022 more"):
            pool.client.scale(1024)
    refusal = "INFO The order to drain actor 999 is refused: There is no actor 999"
    with logs_once(pool, refusal), pytest.raises(NotFound, match="no actor 999"):
        pool.client.drain(999)
    for loads, message in (
        (np.ones((3, 8)), "shape"),
        (-EVEN, "negative"),
        (EVEN * np.nan, "finite"),
    ):
        with pytest.raises(InvalidRequest, match=message):
            pool.client.rebalance(loads)
    assert pool.client.rebalance(skewed(), dry_run=True).moves > 0
    assert pool.client.status().placement_version == version
    pool.client.scale(1)
    status = pool.client.status()
    assert not status.survives_actor_loss
    with pytest.raises(Refused, match="there would be 0"):
        pool.client.drain(status.actors[0].id)


def test_without_the_checkpoint_a_scale_up_fails_and_a_loss_is_reported(pool, checkpoint):
    weights, refusal = checkpoint / "model.safetensors", "model.safetensors is not the file"
    expected = bits(pool.client.generate("Hi", max_tokens=9, logprobs=1))
    first = weights.read_bytes()
    weights.write_bytes(b"")  # in place: a file that was only renamed would go on serving
    try:
        with undisturbed_traffic(pool, STREAMS), pytest.raises(MoerayError, match=refusal):
            pool.client.scale(3)
        wait_until(lambda: is_whole(pool))
        assert pool.client.status().wanted_actors == 2

        send(pool.client.status().actors[0].pid, signal.SIGKILL)
        with pytest.raises(Unavailable, match=refusal):
            pool.client.generate("Hi", max_tokens=9)
        assert pool.http.get("/health").status_code == 503
    finally:
        weights.write_bytes(first)
    wait_until(lambda: pool.http.get("/health").status_code == 200, 60)
    assert bits(pool.client.generate("Hi", max_tokens=9, logprobs=1)) == expected


def test_the_pool_outlives_its_supervisor_and_its_router(pool):
    def pids():
        return [actor.pid for actor in pool.client.status().actors]

    def answers():
        try:
            return pool.client.status().healthy
        except Unavailable:
            return False

    before, expected = pids(), bits(pool.client.generate("Hi", max_tokens=9, logprobs=1))
    restart = "WARNING The supervisor has restarted, and taken over 2 actors"
    with undisturbed_traffic(pool, STREAMS), logs_once(pool, restart):
        process_of(pool, "Supervisor").kill()
        assert pool.client.rebalance(skewed()).moves > 0
    with logs_once(pool, r"WARNING A router has restarted \(pid \d+ on"):
        process_of(pool, "ServeReplica").kill()
        wait_until(answers, 90)
    assert pids() == before
    assert bits(pool.client.generate("Hi", max_tokens=9, logprobs=1)) == expected


def test_top_shows_the_load(pool):
    with undisturbed_traffic(pool, STREAMS):
        view = moeray("top", "--server", pool.address, "--once").stdout
    assert "tokens/s generated" in view
    assert "\n0.0 tokens/s generated" not in view
    assert "▒" in view
    assert all(str(actor.pid) in view for actor in pool.client.status().actors)


@pytest.fixture
def prometheus(pool, tmp_path):
    with running_prometheus(tmp_path, pool.url) as url:
        yield url


def test_rebalancing_from_prometheus_history(pool, prometheus):
    command = "rebalance", "--server", pool.address, "--prometheus", prometheus, "--window", "1h"
    wait_until(lambda: scrapes(prometheus) >= 2)
    assert "no growth of moeray_expert_tokens_total" in moeray(*command).stderr

    before = pool.client.load().expert_tokens
    for layer in range(2):
        pool.client.forward(
            layer, np.ones((500, 75))
        )  # three experts, which two actors share badly
    loads, seen = pool.client.load().expert_tokens - before, scrapes(prometheus)
    wait_until(lambda: scrapes(prometheus) > seen + 1)
    plan = pool.client.rebalance(loads, dry_run=True)
    outcome = f"{plan.moves} experts: imbalance {plan.imbalance_before:.3f} -> 1.000.\n"
    assert moeray(*command, "--dry-run").stdout == f"Would load {outcome}"
    assert moeray(*command).stdout == f"Loaded {outcome}"
    assert moeray(*command).stdout.startswith("Nothing to move")
    (marks,) = json.loads(DASHBOARD.read_text())["annotations"]["list"]
    wait_until(lambda: query(prometheus, marks["expr"]))


def test_a_tight_pool_scales_rebalances_and_mends_by_itself(folder):
    budget = 6.5 * 2 * (3 * 75 * 37 * 2) / 2**30  # six of a layer's eight experts
    flags = "--expert-actors", 3, "--min-actors", 2, "--max-actors", 3, "--rebalance-interval", 0.5
    with serving(folder, "--no-share-experts", "--actor-memory-gib", budget, *flags) as server:

        def skew():
            for layer in range(2):
                server.client.forward(layer, np.ones((2000, 75)))
            return server.client.status()

        wait_until(lambda: len(server.client.status().actors) == 2)
        wait_until(lambda: skew().rebalances > 0)
        wait_until(lambda: skew().imbalance < 1.1)

        status = server.client.status()
        assert not status.survives_actor_loss
        assert server.log().count("INFO Scaling from 3 to 2 actors, because they were busy") == 1
        assert "INFO Rebalanced for the recent load: loaded" in server.log()
        with pytest.raises(Refused, match="fewer than the 2 actors of --min-actors"):
            server.client.drain(status.actors[0].id)
        with undisturbed_traffic(server, STREAMS):
            send(status.actors[0].pid, signal.SIGKILL)
            wait_until(lambda: server.client.status().restarts and is_whole(server), PATIENCE)
        assert max(actor.experts for actor in server.client.status().actors) <= 2 * 6


def test_an_idle_pool_shrinks_only_as_far_as_it_survives_a_loss(folder):
    flags = "--expert-actors", 3, "--max-actors", 4, "--rebalance-interval", 0.1
    with serving(folder, *flags) as server:
        wait_until(lambda: len(server.client.status().actors) == 2)
        time.sleep(2)  # for several more reviews
        status = server.client.status()
    assert (status.wanted_actors, status.survives_actor_loss) == (2, True)
