"""Where actors go among GPUs, what they may hold there, and who is admitted."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch

from expert_actors.placement.planner import plan_placement
from expert_actors.pool.capacity import Capacity
from expert_actors.pool.reservations import (
    ROUTER_GPU_FRACTION,
    is_crowded,
    reserve_gpu,
)
from expert_actors.pool.same_bits import require_same_bits
from expert_actors.table import ActorInfo
from moeray.checkpoint.served_model import ServedModel
from moeray.errors import StartupError
from moeray.kernels.devices import Device
from moeray.machine import GIB
from moeray.model.spec import Precision
from router_service.planning.budgets import cache_on_gpu, gpu_allowance
from router_service.settings import Settings
from tests.support.specs import published_spec


@pytest.fixture(scope="module")
def qwen():
    """54 GiB of experts, and 2.9 GiB in the router."""
    return ServedModel(None, published_spec("qwen3_moe"), Precision())


def actors_on(*devices):
    host = 0, "node", "", 8, 256 * GIB
    return [
        ActorInfo(n, *host, device=d, gpu_memory=0 if d == "cpu" else 24 * GIB, store=str(n))
        for n, d in enumerate(devices)
    ]


def test_shares_leave_ray_no_choice_but_to_spread_the_actors():
    gpus, taken = {"a": 2, "b": 1, "c": 0}, []
    free = {node: [1 - ROUTER_GPU_FRACTION] * count for node, count in gpus.items()}
    counts = Counter(dict.fromkeys([("a", 0), ("a", 1), ("b", 0)], 0))
    for _ in range(24):
        taken.append(reservation := reserve_gpu(gpus, taken, avoided=lambda node: 0))
        _, gpu = min(
            (left, n)
            for n, left in enumerate(free[reservation.node])
            if left >= reservation.num_gpus
        )
        free[reservation.node][gpu] -= reservation.num_gpus
        counts[reservation.node, gpu] += 1
        assert max(counts.values()) - min(counts.values()) <= 1
    with pytest.raises(StartupError, match="No GPU is left"):
        reserve_gpu(gpus, taken, avoided=lambda node: 0)
    lost = taken.pop(4)
    assert reserve_gpu(gpus, taken, avoided=lambda node: 0) == lost


@pytest.mark.parametrize(
    ("gpus", "flags", "actors"),
    [(0, {}, 2), (1, {}, 2), (8, {}, 8), (4, {"cpu_actors": 3}, 7), (8, {"max_actors": 5}, 5)],
)
def test_by_default_each_gpu_gets_an_actor(gpus, flags, actors):
    assert Settings(device="auto", **flags).pool(gpus).expert_actors == actors


def test_a_gpus_actors_share_what_the_router_leaves(qwen):
    settings = replace(Settings(gpu_memory_gib=20).pool(2), router_gpu_bytes=6 * GIB)
    capacity, pool = (
        Capacity(qwen, settings, {"node": "gpu:0"}),
        actors_on("gpu:0", "gpu:0", "gpu:1"),
    )
    assert (qwen.slots(14 * GIB), qwen.slots(20 * GIB)) == (33, 47)
    assert [store.slots for store in capacity.stores(pool).values()] == [17, 16, 47]
    frozen = replace(capacity, withheld={("node", "gpu:0"): 7 * GIB})
    assert [store.slots for store in frozen.stores(pool[1:]).values()] == [16, 47]


def test_experts_that_fit_by_bytes_but_not_by_slots_are_refused_before_a_download():
    mixtral = ServedModel(None, published_spec("mixtral"), Precision())
    with pytest.raises(StartupError, match="Too little GPU memory"):
        cache_on_gpu(mixtral, Settings(), 5, 19 * GIB)


def test_a_mixed_pool_gives_its_gpu_the_hot_experts_and_its_cpu_the_rest(qwen):
    capacity, pool = (
        Capacity(qwen, Settings(device="auto", cpu_actors=1).pool(1)),
        actors_on("gpu:0", "cpu"),
    )
    assert "Add GPUs or --cpu-actors" in capacity.shortfall(pool[:1], 1)
    assert capacity.shortfall(pool, 1) is None
    capacities, placement = list(capacity.stores(pool).values()), np.zeros((2, 2, 128), bool)
    for seed in 0, 1:  # the second load finds the first one's experts in place
        loads = np.random.default_rng(seed).lognormal(0, 1, (2, 128))
        placement = plan_placement(loads, capacities, placement)
        ideal = np.sort(loads)[:, -capacities[0].slots :].sum()
        assert (loads * placement[0]).sum() > 0.98 * ideal
        assert placement.any(axis=0).all()


def test_unlike_devices_are_not_admitted():
    require_same_bits("triton/sm_90", ["triton/sm_90"])
    with pytest.raises(StartupError, match=r"\(triton/sm_80 and triton/sm_90\). Use --mixed-dev"):
        require_same_bits("triton/sm_80", ["triton/sm_90"])
    with pytest.raises(StartupError, match="--portable-kernels"):
        require_same_bits("cpu/portable", ["cpu/avx512-bf16"])


@pytest.mark.parametrize(
    ("gpus", "free", "flags", "gib"),
    [
        (1, 80, {}, (64 - 2.87 - 54) / 2),
        (4, 80, {}, (64 - 2.87 - 13.5) / 2),
        (4, 40, {}, (38 - 2.87 - 13.5) / 2),
        (1, 20, {"cpu_actors": 1}, (18 - 2.87) / 8),
        (1, 80, {"kv_cache_gib": 5}, 5),
    ],
)
def test_the_kv_cache_is_sized_from_the_gpus_free_memory(qwen, gpus, free, flags, gib):
    settings = Settings(device="gpu", ray_address="cluster", **flags)
    budget = cache_on_gpu(qwen, settings, gpus, gpu_allowance(settings, free * GIB, 80 * GIB))
    assert budget / GIB == pytest.approx(gib, abs=0.01)


def test_running_out_of_gpu_memory_names_the_remedies(qwen, monkeypatch):
    with pytest.raises(StartupError, match=r"needs 56\.9 GiB, of which 54\.0 is for experts"):
        cache_on_gpu(qwen, Settings(), 1, 20 * GIB)

    def full(*_, **__):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch, "empty", full)
    with pytest.raises(StartupError, match="GPU has run out of memory: 4 GiB more"):
        Device().empty(GIB)


@pytest.mark.parametrize(
    ("locations", "devices", "crowded"),
    [
        ("a0 a0", {"a": 1}, False),
        ("a0 a0", {"a": 1, "b": 1}, True),
        ("a0 a0", {"a": 2}, True),
        ("a0 b0", {"a": 2, "b": 2}, False),
        ("a0 a0 b0", {"a": 1, "b": 1}, False),
        ("a0 a0 a0 b0", {"a": 1, "b": 1}, True),
        ("a0 a0 a0 b0", {"a": 1}, False),
    ],
)
def test_an_actor_moves_only_to_a_device_that_is_then_no_fuller(locations, devices, crowded):
    assert is_crowded(list(map(tuple, locations.split())), devices) == crowded
