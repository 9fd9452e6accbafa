"""The machine code itself: from the disk cache, and for CPUs other than this one."""

import os
import platform
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from llvmlite.binding import get_host_cpu_features

from moeray.kernels.cpu.target import has_fast_subnormals

pytestmark = pytest.mark.slow

ASSEMBLY = """
import numpy as np
from numba import typeof, types
from moeray.kernels.cpu.grouped_gemm import grouped_gemm

def empty(dimensions, dtype):
    return typeof(np.zeros((1,) * dimensions, dtype))

rows, indices, panel = np.uint16, np.int32, np.uint8 if "{operand}" == "int8" else np.uint16
signature = (
    empty(2, np.{operand}), empty(1, indices), empty(2, indices), empty(1, np.int64),
    empty(5, panel), empty(1, np.float32), empty(1, np.float32), empty(2, rows),
    empty(3, np.float32), empty(1, np.float32),
)
signature = empty(1, np.int64), types.boolean, typeof(1), types.StarArgTuple(signature)
grouped_gemm.compile(signature)
print(grouped_gemm.inspect_asm(signature))
"""


def test_kernels_are_right_when_loaded_from_disk():
    """What Numba stores is optimised once more than what it runs after compiling."""
    tests = [Path(__file__).with_name(f"test_{name}.py") for name in ("gemm", "int8", "attention")]
    run = [sys.executable, "-m", "pytest", "-q", "-x", "-m", "not triton", *tests]
    run += ["-p", "no:cacheprovider", "-k", "reference"]
    for _ in range(2):
        result = subprocess.run(
            [*run, "-s"],
            env=os.environ | {"NUMBA_DEBUG_CACHE": "1"},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-3000:]
        if "data saved" not in result.stdout:
            break
    assert "data loaded" in result.stdout
    assert "data saved" not in result.stdout


@pytest.mark.extra
def test_processes_that_start_together_compile_a_kernel_once(tmp_path):
    script = """
import numpy as np
from moeray.kernels.grouping import group_assignments
group_assignments(np.zeros((1, 1), np.int32), np.ones((1, 1), bool), np.ones(1))
"""
    variables = os.environ | {"MOERAY_KERNEL_CACHE": str(tmp_path), "NUMBA_DEBUG_CACHE": "1"}
    run = partial(subprocess.check_output, text=True, env=variables)
    with ThreadPoolExecutor() as threads:
        logs = "".join(threads.map(run, [[sys.executable, "-c", script]] * 2))
    assert len(re.findall(r"data saved.*\._group-", logs)) == 1


CODED = """
import torch
from moeray.quant.published import PUBLISHED_FORMATS
from tests.support.backends import BACKENDS
from tests.support.gemm import mix, random_layer

torch.manual_seed(0)
for format in PUBLISHED_FORMATS.values():
    layer, _ = random_layer(9, 160, 96, format, bias=True)
    print(mix(BACKENDS["portable"](torch.float32, 1), *layer, 1).tolist())
"""


@pytest.mark.skipif(not has_fast_subnormals(), reason="this CPU has only one way to read codes")
def test_both_ways_of_reading_codes_give_the_same_bits(capsys):
    exec(CODED, {})
    features = get_host_cpu_features().flatten().replace("+sse4a", "-sse4a")
    variables = os.environ | {"NUMBA_CPU_FEATURES": features}
    other = subprocess.check_output([sys.executable, "-c", CODED], env=variables, text=True)
    assert other == capsys.readouterr().out


AVX512 = "+avx,+avx2,+fma,+avx512f,+avx512bw,+avx512vl,+avx512dq"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="compiles for other x86 CPUs")
@pytest.mark.parametrize(
    ("cpu", "features", "operand", "multiply", "rows", "per_line", "registers"),
    [
        ("znver4", f"{AVX512},+avx512bf16", "uint16", r"vdpbf16ps.*zmm", 6, 4, 24),
        ("skylake-avx512", AVX512, "float32", r"vfmadd\d+ps.*zmm", 6, 8, 24),
        ("haswell", "+avx,+avx2,+fma", "float32", r"vfmadd\d+ps.*ymm", 5, 4, 10),
        ("znver4", f"{AVX512},+avx512vnni", "int8", r"vpdpbusd.*zmm", 6, 4, 24),
        ("alderlake", "+avx,+avx2,+fma,+avxvnni", "int8", r"vpdpbusd.*ymm", 5, 2, 10),
    ],
    ids=["avx512-bf16", "avx512", "avx2", "avx512-vnni", "avx-vnni"],
)
def test_tallest_tile_keeps_its_sums_in_vector_registers(
    cpu, features, operand, multiply, rows, per_line, registers, tmp_path
):
    target = {
        "NUMBA_CPU_NAME": cpu,
        "NUMBA_CPU_FEATURES": features,
        "MOERAY_KERNEL_CACHE": tmp_path,
    }
    script = [sys.executable, "-c", ASSEMBLY.format(operand=operand)]
    assembly = subprocess.check_output(script, env=os.environ | target, text=True)
    loops = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)+?)\tj\w+\t\1$", assembly, re.MULTILINE)
    tallest = [body for _, body in loops if len(re.findall(multiply, body)) == rows * per_line]
    assert tallest
    for body in tallest:
        sums = re.findall(rf"{multiply}(\d+)$", body, re.MULTILINE)
        stored = re.findall(r"mm(\d+), -?\d*\(", body)
        assert len(set(sums)) == registers, body
        assert not set(sums) & set(stored), body
