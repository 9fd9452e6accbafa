"""The router's half of failover, against shards that the test breaks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from moeray import Unavailable
from tests.support.local import bits, crash, local_server, sabotage
from tests.support.requests import REQUESTS
from tests.support.served import wait_until

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")

STREAMS = REQUESTS[:8]


@pytest.fixture(scope="module")
def undisturbed(folder):
    with local_server(folder) as server:
        return [bits(answer) for answer in server.generate_all(STREAMS)]


def test_a_crash_in_mid_step_goes_to_the_replica_and_is_counted_once(folder, undisturbed):
    with local_server(folder, expert_actors=3, expert_replicas=2) as server:
        sabotage(server, 1, crash)
        assert [bits(answer) for answer in server.generate_all(STREAMS)] == undisturbed
        status, tokens = server.admin.status(), server.admin.load().expert_tokens.sum()
    assert [actor.state for actor in status.actors] == ["ready", "late", "ready"]
    fed = sum(len(request["token_ids"]) + request["max_tokens"] - 1 for request in STREAMS)
    assert tokens == sum(actor.rows for actor in status.actors) == fed * 3 * 2
    assert server.metric("failovers_total") == 1


def test_a_frozen_actor_that_wakes_and_writes_spoils_nothing(folder, undisturbed):
    woken, done = threading.Event(), threading.Event()

    def freeze(out):
        woken.wait()
        while not done.wait(0.0001):
            out.fill(0x7FC0)
        return 1.0

    with local_server(folder, expert_replicas=2) as server, ThreadPoolExecutor() as threads:
        sabotage(server, 0, freeze)
        answers = threads.submit(server.generate_all, STREAMS)
        wait_until(lambda: server.pool.probes)
        woken.set()
        server.pool.probes.pop()()
        try:
            assert [bits(answer) for answer in answers.result()] == undisturbed
            assert [bits(answer) for answer in server.generate_all(STREAMS)] == undisturbed
        finally:
            done.set()


def test_without_a_replica_the_step_waits_and_stays_healthy(folder, undisturbed):
    with local_server(folder) as server, ThreadPoolExecutor() as threads:
        sabotage(server, 0, crash)
        answers = threads.submit(server.generate_all, STREAMS)
        wait_until(lambda: server.pool.probes)
        status = server.admin.status()
        assert (status.healthy, status.fewest_replicas, answers.done()) == (True, 0, False)
        server.pool.probes.pop()()
        assert [bits(answer) for answer in answers.result()] == undisturbed


def test_past_the_timeout_requests_fail_until_it_is_mended(folder, undisturbed):
    with local_server(folder, failover_timeout=0.2) as server:
        sabotage(server, 0, crash)
        for _ in range(2):
            with pytest.raises(Unavailable, match=r"no actor for over 0\.2 s"):
                server.generate(**STREAMS[0])
        status = server.admin.status()
        assert (status.healthy, status.kv_cache_usage) == (False, 0)
        server.pool.probes.pop()()
        assert server.admin.status().healthy
        assert bits(server.generate(**STREAMS[0])) == undisturbed[0]


def test_an_actor_that_fails_every_hop_is_reported_and_fails_no_request(folder, undisturbed):
    with local_server(folder, expert_replicas=2) as server:
        server.shards[0].run = lambda *given: crash(given[3])
        server.pool.when_answering = lambda member, then: threading.Timer(0.01, then).start()
        broken, sound = server.admin.directory.view.peers
        while not broken.is_stuck:
            assert bits(server.generate(**STREAMS[0])) == undisturbed[0]
    assert not sound.is_stuck


def test_when_mending_is_impossible_requests_do_not_wait(folder):
    with local_server(folder) as server:
        table = server.pool.first_table()
        lost = replace(table, members=table.members[:1], placement=table.placement[:1])
        server.admin.directory.adopt(replace(lost, problem="The disk is gone."))
        with pytest.raises(Unavailable, match="The disk is gone"):
            server.generate(**STREAMS[0])
