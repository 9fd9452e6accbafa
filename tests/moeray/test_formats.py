"""What every `Format` must keep to. The kernels' tests check what its values mean."""

import math
import pickle
import subprocess
import sys

import pytest
import torch

from moeray.kernels.cpu.panels import CODED_INPUTS
from moeray.kernels.quantise import quantise
from moeray.model.spec import ExpertSpec
from moeray.quant.formats import PLAIN, Weight
from moeray.quant.fp8 import FP8
from moeray.quant.int8 import INT8
from moeray.quant.published import PUBLISHED_FORMATS

FORMATS = [PLAIN, INT8, *PUBLISHED_FORMATS.values()]
every_format = pytest.mark.parametrize("format", FORMATS, ids=str)

WITHOUT_TORCH = """
import pickle, sys
import moeray.checkpoint.pinned, moeray.checkpoint.served_model
assert all(spec.size(2) for spec in pickle.load(sys.stdin.buffer))
assert "torch" not in sys.modules
"""


def zeros(format, outputs=256, inputs=384):
    parts = format.parts(outputs, inputs, torch.bfloat16)
    tensors = {name: torch.zeros(part.shape, dtype=part.dtype) for name, part in parts.items()}
    return Weight(**tensors, format=format)


@every_format
def test_parts_add_up_to_the_size_and_expand_to_the_matrix(format):
    parts = format.parts(256, 384, torch.bfloat16).values()
    stored = sum(math.prod(part.shape) * part.dtype.itemsize for part in parts)
    assert stored == format.size(256 * 384, outputs=256, itemsize=2)
    assert zeros(format).expand().shape == (256, 384)


@every_format
def test_a_format_is_the_same_object_in_another_process(format):
    assert pickle.loads(pickle.dumps(format)) is format


def test_the_cpu_pads_rows_to_whole_blocks_of_every_code():
    assert all(CODED_INPUTS % format.code.block == 0 for format in FORMATS if format.code)


def test_a_spec_in_any_format_is_sized_without_torch():
    specs = pickle.dumps([ExpertSpec(4, 2, 128, 128, format) for format in FORMATS])
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH], input=specs, check=True)


def test_scales_without_a_format_are_refused():
    with pytest.raises(ValueError, match="this one is plain"):
        Weight(torch.zeros(2, 2), scales=torch.ones(2))


def test_a_quantised_weight_is_kept_in_its_format_and_refused_in_another():
    weight = zeros(FP8)
    assert quantise(weight, FP8) is weight
    with pytest.raises(ValueError, match="fp8 cannot be converted to int8"):
        quantise(weight, INT8)
