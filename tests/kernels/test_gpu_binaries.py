"""The Triton kernels compiled for real GPUs, at real models' shapes. No GPU is needed."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.families import FAMILIES

pytestmark = [pytest.mark.triton, pytest.mark.slow]

SHARED_BYTES = {80: 163 << 10, 86: 99 << 10, 90: 227 << 10}  # the most for one thread block
KERNELS = {
    *("add_rms_norm", "norm_spans", "rotate_and_store", "paged_attention"),
    *("gate", "group_by_expert", "grouped_gemm", "weighted_sum"),
}
INT8 = {"gate", "group_by_expert", "quantise_rows", "grouped_gemm", "weighted_sum"}


def compile_for(architectures, dtype, families):
    def run(architecture):
        limits = str(architecture), str(SHARED_BYTES[architecture])
        command = [sys.executable, "-m", "tests.kernels.compile_for", *limits, dtype, *families]
        variables = os.environ | {"TRITON_INTERPRET": "0"}
        kernels = json.loads(subprocess.check_output(command, env=variables))
        assert {kernel["name"] for kernel in kernels} == (INT8 if dtype == "int8" else KERNELS)
        assert [k for k in kernels if k["shared"] > SHARED_BYTES[architecture]] == []
        return kernels

    with ThreadPoolExecutor() as threads:
        return list(threads.map(run, architectures))


def test_mimo_and_granite_fit_and_use_the_tensor_cores_on_ampere_and_hopper():
    builds = compile_for([80, 90], "bfloat16", ["mimo_v2_flash", "granitemoe"])
    for kernels, instruction in zip(builds, ["mma", "wgmma"], strict=True):
        assert [kernel for kernel in kernels if kernel["spilled"] > 64] == []
        for kernel in kernels:
            # One kind of instruction at every height is what keeps a row's bits.
            if kernel["name"] in ("grouped_gemm", "paged_attention"):
                assert kernel["multiplies"] == [[instruction, "k16"]], kernel
                assert kernel["streams"], kernel


@pytest.mark.extra
@pytest.mark.timeout(1500)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_family_fits_even_on_a_small_gpu(dtype):
    compile_for([86, 90], dtype, FAMILIES)


def test_int8_uses_the_tensor_cores_too():
    for kernels in compile_for([80, 90], "int8", ["granitemoe", "mixtral"]):
        assert [kernel for kernel in kernels if kernel["spilled"] > 64] == []
        gemms = (kernel for kernel in kernels if kernel["name"] == "grouped_gemm")
        assert {depth for kernel in gemms for _, depth in kernel["multiplies"]} == {"k32"}
