from pathlib import Path

import numpy as np
import pytest
import torch

from moeray.checkpoint.config import read_spec
from moeray.experts.address import StoreAddress
from moeray.experts.shard import Shard
from moeray.experts.store import ExpertStore
from moeray.kernels.cpu.backend import CpuBackend
from moeray.kernels.interface import Groups
from tests.support.versions import pinned

FIRST_HALF = np.tile(np.arange(8) < 4, (2, 1))
SECOND_HALF = ~FIRST_HALF


def new_shard(folder, *stores):
    return Shard(read_spec(folder), CpuBackend(torch.float32, 1), stores)


def run(shard, expert):
    out = np.empty((1, 75), np.float32)
    groups = Groups(np.array([[expert, 1]], np.int32), np.zeros(1, np.int32))
    shard.run(1, np.ones((1, 75), np.float32), groups, out)
    return out


def test_a_shard_holds_its_own_experts_and_no_others(folder):
    shard = new_shard(folder)
    shard.load(pinned(folder), FIRST_HALF, version=1)
    shard.hold(FIRST_HALF)
    assert [shard.store.slot(n).any() for n in range(16)] == FIRST_HALF.ravel().tolist()
    assert run(shard, 0).any()
    with pytest.raises(LookupError, match="not held here"):
        run(shard, 7)


def test_shards_of_one_store_run_each_others_experts(folder):
    owner = new_shard(folder)
    borrower = new_shard(folder, owner.store.address)
    owner.load(pinned(folder), SECOND_HALF, version=1)
    for shard in owner, borrower:
        shard.hold(SECOND_HALF)
    assert run(owner, 7).any()
    assert np.array_equal(run(borrower, 7), run(owner, 7))


def fill(store, slots, version):
    with store.filling(slots, version):
        for index in np.flatnonzero(slots):
            store.slot(index).fill_(1)


def test_only_filled_slots_take_memory():
    def slots_of_memory():
        return 512 * Path(store.address.path).stat().st_blocks / (3 << 20)

    store = ExpertStore(1000, 3 << 20)
    fill(store, np.isin(np.arange(1000), [1, 5, 6, 7]), version=1)
    assert 4 <= slots_of_memory() <= 7
    store.keep_only(np.arange(1000) == 6, version=1)
    assert store.slot(6).all()
    assert 1 <= slots_of_memory() <= 3


def test_an_outdated_order_to_free_slots_is_ignored():
    sleeper = ExpertStore(2, 1 << 16)
    fill(ExpertStore(2, 1 << 16, [sleeper.address]), np.array([False, True]), version=8)
    sleeper.keep_only(np.array([True, False]), version=7)
    assert sleeper.slot(1).all()


def test_a_path_that_now_leads_elsewhere_is_not_joined(tmp_path):
    (tmp_path / "other").write_text("untouched")
    stale = [StoreAddress("moeray-experts-0", str(tmp_path / name)) for name in ("other", "gone")]
    assert ExpertStore(2, 1 << 16, stale).address.name != "moeray-experts-0"
    assert (tmp_path / "other").read_text() == "untouched"
