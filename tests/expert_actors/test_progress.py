"""What counts as progress, in an actor and in the pool."""

import asyncio
import threading
from pathlib import Path

import pytest

from expert_actors.pool.heartbeat import HEARTBEAT_SECONDS, HeartbeatMonitor
from expert_actors.pool.managed_actor import ManagedActor
from expert_actors.pool.repair import RepairProgress
from expert_actors.pool.reservations import Reservation
from expert_actors.pool.state import PoolState
from expert_actors.progress import Progress
from expert_actors.table import Heartbeat
from moeray import MoerayError
from moeray.checkpoint.files import ModelFiles
from tests.support.served import wait_until


def test_a_start_progresses_while_its_own_thread_computes():
    progress, working, done = Progress(), threading.Event(), threading.Event()

    @progress.starting(ModelFiles("model", Path()))
    def start():
        working.wait()
        while not done.is_set():
            pass

    threading.Thread(target=start).start()
    try:
        sum(range(20_000_000))
        assert progress.read() == 0
        working.set()
        wait_until(lambda: progress.read() > 1)
    finally:
        working.set()
        done.set()


def test_a_start_progresses_while_its_download_grows(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    blobs, progress = tmp_path / "models--org--model" / "blobs", Progress()
    with progress.starting(ModelFiles("org/model", Path(), revision="0" * 40)):
        before = progress.read()
        blobs.mkdir(parents=True)
        (blobs / "weights.incomplete").write_bytes(b"x" * (1 << 20))
        assert progress.read() >= before + (1 << 20) // 512


def counts(repair):
    before = repair.count
    repair.note_activity()
    return repair.count > before


def test_only_an_outage_has_progress():
    repair = RepairProgress()
    assert not counts(repair)
    repair.note_missing(8)
    assert all(counts(repair) for _ in range(1000))
    repair.note_missing(0)
    assert not counts(repair)


def test_a_crash_loop_stops_counting_until_it_gets_further():
    repair, counted = RepairProgress(), []
    for _ in range(8):  # each replacement loads some experts, and dies with them
        for missing in 8, 6:
            repair.note_missing(missing)
        counted.append(counts(repair))
        repair.note_interruption()
    assert counted == [True] * 4 + [False] * 4
    repair.note_missing(5)
    assert counts(repair)


def test_the_loss_of_many_actors_at_once_is_no_crash_loop():
    repair = RepairProgress()
    for lost in range(1, 17):
        repair.note_missing(lost)
        repair.note_interruption()
    assert counts(repair)


def test_a_start_is_given_up_only_when_none_on_its_node_moves():
    compiling, waiting = (ManagedActor(number, None, Reservation("node")) for number in range(2))
    state = PoolState(2, None, version=1)
    monitor = HeartbeatMonitor({0: compiling, 1: waiting}, state, asyncio.Event(), 30)

    def beat(seconds, progress):
        for count in range(int(seconds / HEARTBEAT_SECONDS)):
            monitor.note_heartbeat(compiling, Heartbeat(0, 0.0, progress(count)))
            monitor.note_heartbeat(waiting, Heartbeat(0, 0.0, 0))

    beat(1000, lambda count: count)
    beat(59, lambda count: -1)
    with pytest.raises(MoerayError, match="no further with its start for 60 s"):
        beat(2, lambda count: -1)
