"""The router's half of failover, against shards that the test breaks."""

import errno
import gc
import os
import resource
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from ray.exceptions import ActorDiedError, GetTimeoutError, ObjectStoreFullError, RayTaskError

from expert_actors.links.interface import HopInput, LinkError, ResourceError
from expert_actors.links.object_store import ObjectStoreLink
from moeray import Unavailable
from moeray.kernels.cpu.backend import CpuBackend
from moeray.kernels.interface import Groups
from router_service.dispatch.dispatcher import Dispatcher
from tests.support.local import bits, crash, local_server, sabotage
from tests.support.requests import REQUESTS
from tests.support.served import wait_until

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning"),
]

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
        server.pool.frozen[0].set()
        woken.wait()
        while not done.wait(0.0001):
            out.fill(0x7FC0)
        return 1.0

    with local_server(folder, expert_replicas=2) as server, ThreadPoolExecutor() as threads:
        sabotage(server, 0, freeze)
        answers = threads.submit(server.generate_all, STREAMS)
        wait_until(lambda: server.pool.probes)
        server.pool.frozen[0].clear()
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
        server.pool.when_answering = lambda actor, then: threading.Timer(0.01, then).start()
        broken, sound = server.router.routing_table.view.peers
        while not broken.is_stuck:
            assert bits(server.generate(**STREAMS[0])) == undisturbed[0]
    assert not sound.is_stuck


def test_when_mending_is_impossible_requests_do_not_wait(folder):
    with local_server(folder) as server:
        table = server.pool.first_table()
        lost = replace(table, actors=table.actors[:1], placement=table.placement[:1])
        server.router.routing_table.update(replace(lost, problem="The disk is gone."))
        with pytest.raises(Unavailable, match="The disk is gone"):
            server.generate(**STREAMS[0])


@pytest.fixture
def clock(monkeypatch):
    """The time by which the router times out, which only the test moves on."""
    clock = SimpleNamespace(now=1.0)
    clock.monotonic = clock.perf_counter = lambda: clock.now
    for module in "routing_table", "dispatcher":
        monkeypatch.setattr(f"router_service.dispatch.{module}.time", clock)
    return clock


def hop_rows(server):
    router, backend = server.router, CpuBackend(torch.bfloat16, 1)
    dispatcher = Dispatcher(router.routing_table, server.pool, backend, router.pool_metrics)
    out, topk_ids = torch.empty(2, 75), torch.tensor([[0, 1, 2], [5, 6, 7]], dtype=torch.int32)
    dispatcher.combine(dispatcher.dispatch(0, torch.ones(2, 75), topk_ids), torch.ones(2, 3), out)
    return out.tolist()


@pytest.mark.parametrize("is_mended", [True, False])
def test_a_long_repair_times_out_only_when_it_stands_still(folder, clock, is_mended):
    with local_server(folder, failover_timeout=60) as server, ThreadPoolExecutor() as threads:
        routing_table, expected = server.router.routing_table, hop_rows(server)
        run, server.pool.probes = server.shards[0].run, []
        server.shards[0].run = lambda *given: crash(given[3])
        rows = threads.submit(hop_rows, server)
        for count in range(1, 11):
            wait_until(lambda: server.pool.probes and server.metric("failovers_total"))
            clock.now += 59
            routing_table.note_repair_progress(count)
            assert server.admin.status().healthy
        if is_mended:
            server.pool.probes.pop()()  # the first try after the repair fails too
            wait_until(lambda: server.pool.probes)
            server.shards[0].run = run
            server.pool.probes.pop()()
            assert rows.result() == expected
        else:
            clock.now += 61
            routing_table.note_repair_progress(10)
            with pytest.raises(Unavailable, match="over 60 s, with no progress"):
                rows.result()


def test_a_hop_that_ends_every_repaired_actor_is_given_up(folder, clock):
    with local_server(folder, failover_timeout=60) as server, ThreadPoolExecutor() as threads:
        server.shards[0].run, server.pool.probes = lambda *given: crash(given[3]), []
        rows, repairs = threads.submit(hop_rows, server), 0
        while not rows.done():
            wait_until(lambda n=repairs: rows.done() or server.metric("failovers_total") > n)
            repairs, clock.now = repairs + 1, clock.now + 50
            server.router.routing_table.note_repair_progress(repairs)
            server.pool.probes.pop()()
            assert repairs < 10
        with pytest.raises(Unavailable, match="within 60 s: it closed the link"):
            rows.result()


@contextmanager
def descriptors_left(count):
    gc.collect()  # or a collection could free some in the middle of the test
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/proc/self/fd")))  # noqa: PTH208
    with ExitStack() as undo:
        undo.callback(resource.setrlimit, resource.RLIMIT_NOFILE, limits)
        resource.setrlimit(resource.RLIMIT_NOFILE, (highest + 10, limits[1]))
        taken = []
        with suppress(OSError):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for file in taken[:count]:
            os.close(file)
        for file in taken[count:]:
            undo.callback(os.close, file)
        yield


@pytest.mark.parametrize("left", range(4))
def test_a_hop_outlasts_a_want_of_descriptors_at_either_end(folder, left):
    """The router's socket, buffer and mapping take one each. Then the actor's end runs out."""
    with local_server(folder, expert_actors=1) as server, ThreadPoolExecutor() as threads:
        expected, (peer,) = hop_rows(server), server.router.routing_table.view.peers
        kept, peer.idle_links, server.pool.probes = peer.idle_links, [], []
        with descriptors_left(left):
            rows = threads.submit(hop_rows, server)
            wait_until(lambda: server.pool.probes or rows.done())
        server.pool.probes.pop()()
        assert rows.result() == expected
        assert peer.idle_links != kept


@pytest.mark.parametrize(
    ("target", "error"),
    [
        ("ray.put", ObjectStoreFullError()),
        ("ray.put", RuntimeError("Ray's raylet does not answer")),
        ("mmap.mmap", OSError(errno.ENOMEM, "Cannot allocate memory")),
        ("os.memfd_create", OSError(errno.EMFILE, "Too many open files")),
    ],
)
def test_the_routers_own_fault_is_held_against_no_actor(
    folder, undisturbed, monkeypatch, caplog, target, error
):
    with local_server(folder) as server, ThreadPoolExecutor() as threads:
        failing = Mock(side_effect=error)
        with monkeypatch.context() as patch:
            patch.setattr(target, failing)
            if target == "ray.put":
                patch.setattr("expert_actors.links.object_store.INLINE_BYTES", 0)
                patch.setattr(server.pool, "open_link", lambda actor: ObjectStoreLink(None))
            answers = threads.submit(server.generate_all, STREAMS)
            wait_until(lambda: failing.call_count > 50 or answers.done())
            assert [peer.misses for peer in server.router.routing_table.view.peers] == [0, 0]
        assert [bits(answer) for answer in answers.result()] == undisturbed
    warnings = [record for record in caplog.records if record.levelname == "WARNING"]
    assert [record.args[0] for record in warnings] == [0, 1]


@pytest.mark.parametrize(
    ("error", "kind"),
    [
        (GetTimeoutError(), LinkError),
        (ActorDiedError(), LinkError),
        (RayTaskError("run", "", ValueError()), LinkError),
        (RayTaskError("run", "", ObjectStoreFullError()), ResourceError),
        (ObjectStoreFullError(), ResourceError),
        (OSError(errno.EMFILE, "Too many open files"), ResourceError),
    ],
)
def test_whose_fault_a_failed_ray_call_is(monkeypatch, error, kind):
    monkeypatch.setattr("ray.get", Mock(side_effect=error))
    link, groups = ObjectStoreLink(Mock()), Groups(np.int32([[0, 1]]), np.int32([0]))
    link.send(HopInput(0, np.zeros((2, 75), np.uint16), [groups.tokens]), groups)
    with pytest.raises(LinkError) as raised:
        link.receive(1)
    assert raised.type is kind


def test_hops_sent_by_an_outdated_table_are_held_against_no_actor(folder):
    with local_server(folder, expert_replicas=2) as server:
        routing_table = server.router.routing_table
        for peer in routing_table.view.peers * 5:
            routing_table.mark_failed(peer, LinkError("it closed the link"))
        placement = routing_table.view.table.placement.copy()
        placement[0, 0, 0] = False
        routing_table.update(replace(routing_table.view.table, placement=placement))
        assert [peer.is_stuck for peer in routing_table.view.peers] == [False, True]
