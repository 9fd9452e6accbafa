"""The quantised formats that checkpoints come in."""

from moeray.quant.formats import Format
from moeray.quant.fp8 import FP8
from moeray.quant.mxfp4 import MXFP4

# By the quant_method in config.json's quantization_config.
PUBLISHED_FORMATS: dict[str, Format] = {format.name: format for format in (FP8, MXFP4)}
