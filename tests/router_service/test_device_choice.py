"""What `--device` does with a GPU that is small or busy. Only the GPU's own report is made up."""

import shutil
from pathlib import Path

import pytest

from moeray.errors import StartupError
from moeray.machine import GIB
from moeray.preflight import describe_model
from router_service.planning import devices
from router_service.planning.plan import Devices
from router_service.settings import Settings

GRANITE = Path(__file__).parents[1] / "support/configs/granitemoe.json"


@pytest.fixture
def plan(tmp_path, monkeypatch):
    """Plans Granite beside one GPU, which has `free` of `total` GiB. None is no room for CUDA."""
    shutil.copy(GRANITE, tmp_path / "config.json")

    def plan(free, total, **flags):
        def gpu_memory():
            if free is None:
                raise RuntimeError("CUDA error: out of memory\nCompile with TORCH_USE_CUDA_DSA")
            return free * GIB, total * GIB

        monkeypatch.setattr(devices, "why_no_gpu", lambda local: None)
        monkeypatch.setattr(devices, "gpu_memory", gpu_memory)
        settings = Settings(model=str(tmp_path), **{"device": "auto"} | flags)
        return devices.fit_to_devices(describe_model(settings), settings, Devices(1, 1))

    return plan


def test_a_gpu_with_room_is_used(plan):
    chosen = plan(23, 24)
    assert (chosen.router_on_gpu, chosen.pool.cpu_actors, chosen.remark) == (True, 0, None)


@pytest.mark.parametrize(
    ("free", "total", "flags", "cause"),
    [
        (4, 4, {}, "Too little GPU memory"),
        (3, 80, {}, "Too little GPU memory"),
        (5, 8, {"max_model_len": 8192}, "the KV cache needs"),
        (None, 80, {}, "The GPU is busy: CUDA error: out of memory."),
    ],
)
def test_cpus_stand_in_for_one_without_unless_it_was_asked_for(plan, free, total, flags, cause):
    chosen = plan(free, total, **flags)
    assert not chosen.router_on_gpu
    assert (chosen.pool.cpu_actors, chosen.pool.gpu_memory_gib) == (None, None)
    assert chosen.remark.startswith("Not using the GPU.")
    assert cause in chosen.remark
    with pytest.raises(StartupError, match=cause):
        plan(free, total, device="gpu", **flags)


def test_a_refusal_names_each_cause_once(plan):
    with pytest.raises(StartupError, match=r"GPU memory.*On the CPU: Too little memory"):
        plan(4, 4, kv_cache_gib=100_000)
    with pytest.raises(StartupError, match=r"^--max-model-len is 9,000,000, [^.]*\.$"):
        plan(23, 24, max_model_len=9_000_000)
