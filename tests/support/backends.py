"""Every back end, by name, and cases to try on each."""

import random
from functools import partial

import pytest
import torch

from moeray.kernels.choose import gpu_backend
from moeray.kernels.cpu.backend import CpuBackend
from moeray.kernels.reference import ReferenceBackend
from moeray.model.spec import Precision, router_format

# "dot" is the path for AVX-512 BF16 and VNNI. On other CPUs those instructions are spelled out.
# "triton" runs on a GPU if there is one, and otherwise in the interpreter.
BACKENDS = {
    "reference": lambda dtype, threads, quantize=None: ReferenceBackend(
        dtype, router_format(quantize)
    ),
    "portable": partial(CpuBackend, dot_products=False),
    "dot": partial(CpuBackend, dot_products=True),
    "native": CpuBackend,
    "triton": lambda dtype, threads, quantize=None: gpu_backend(
        Precision(str(dtype).removeprefix("torch."), quantize=quantize)
    ),
}
TRITON = pytest.param("triton", marks=pytest.mark.triton)
BF16_EPSILON = 2**-8  # the most that rounding to bfloat16 changes a value, relative to it

every_path = pytest.mark.parametrize(
    ("path", "dtype"),
    [
        pytest.param("portable", torch.float32, id="fp32"),
        pytest.param("portable", torch.bfloat16, id="bf16"),
        pytest.param("dot", torch.bfloat16, id="bf16-dot"),
        pytest.param("triton", torch.float32, id="fp32-triton", marks=pytest.mark.triton),
        pytest.param("triton", torch.bfloat16, id="bf16-triton", marks=pytest.mark.triton),
    ],
)
tuned = pytest.mark.parametrize("path", ["portable", TRITON])


def is_interpreted(path):
    return path == "triton" and not torch.cuda.is_available()


def cases(path, *choices):
    """Seeded combinations in which every value of each of `choices` occurs.

    Triton gets only as many as that takes, because it must interpret or compile each.
    """
    count, generator = max(map(len, choices)) * (1 if path == "triton" else 6), random.Random(0)
    columns = [[values[n % len(values)] for n in range(count)] for values in choices]
    for column in columns:
        generator.shuffle(column)
    return zip(*columns, strict=True)


def exact(*shape):
    """Random values that bfloat16 holds exactly, so that only the order of summation can differ."""
    return torch.randn(shape).bfloat16().float()


def blank(backend, *shape):
    return backend.device.empty(*shape).fill_(torch.nan)
