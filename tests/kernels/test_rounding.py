"""CPUs that round differently have back ends of different names, and are not admitted as alike."""

import os
import platform
import subprocess
import sys

import pytest
import torch

from expert_actors.pool.same_bits import require_same_bits
from moeray.errors import StartupError
from moeray.kernels.cpu.backend import CpuBackend

NAME = """
import torch
from moeray.kernels.cpu.backend import CpuBackend
print(CpuBackend(torch.float32, 1).name)
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "features", "name"),
    [
        ("haswell", "+avx,+avx2,+fma", "cpu/portable"),
        ("haswell", "+avx,+avx2,-fma", "cpu/portable@no-fma"),  # as a hypervisor may mask it
        ("sandybridge", "+avx,+fma", "cpu/portable@no-avx2"),
    ],
)
def test_name_says_how_the_cpu_rounds(cpu, features, name):
    variables = os.environ | {"NUMBA_CPU_NAME": cpu, "NUMBA_CPU_FEATURES": features}
    assert subprocess.check_output([sys.executable, "-c", NAME], env=variables).split() == [
        name.encode()
    ]


def test_name_has_the_architecture(monkeypatch):
    monkeypatch.setattr(platform, "machine", lambda: "aarch64")
    assert CpuBackend(torch.float32, 1).name == "cpu/portable@aarch64"


@pytest.mark.parametrize(
    ("newcomer", "others", "portable_helps"),
    [
        ("cpu/avx512-bf16+vnni", ["cpu/portable"], True),
        ("cpu/portable@no-fma", ["cpu/portable"], False),
        ("cpu/avx512-bf16", ["cpu/portable@aarch64"], False),
        ("cpu/avx512-bf16", ["cpu/portable", "cpu/portable@no-fma"], False),
        ("cpu/portable", ["triton/sm_90"], False),
    ],
)
def test_portable_kernels_are_advised_only_where_they_help(newcomer, others, portable_helps):
    with pytest.raises(StartupError, match="--mixed-devices") as refusal:
        require_same_bits(newcomer, others)
    assert ("--portable-kernels" in str(refusal.value)) == portable_helps
