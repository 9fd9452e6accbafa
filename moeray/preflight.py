"""Reads what a model is, decides how it is to be computed, and checks that it can be served."""

from dataclasses import replace

from moeray.checkpoint.config import read_spec
from moeray.checkpoint.files import ModelFiles
from moeray.checkpoint.layout import verify
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.checkpoint.served_model import ServedModel
from moeray.checkpoint.tensors import Checkpoint
from moeray.checkpoint.version import CheckpointVersion
from moeray.errors import StartupError
from moeray.model.spec import Precision, SavedLayerSpec
from moeray.settings import EngineSettings
from moeray.text.sampling import read_sampling_defaults
from moeray.text.tokenizer import load_tokenizer


def describe_model(settings: EngineSettings) -> ServedModel:
    files = ModelFiles.find(settings.model, settings.revision)
    spec = read_spec(files.folder)
    precision = Precision(
        settings.dtype or spec.usual_dtype, settings.portable_kernels, settings.quantize
    )
    if precision.expert_format:
        if (format := spec.experts.format).is_quantised:
            raise StartupError(
                f"--quantize needs 16 or 32 bits, and this model is already {format}."
            )
        spec = spec.with_format(precision.expert_format)
    return ServedModel(files, spec, precision, settings.step_tokens)


def check_model(model: ServedModel, tensors: bool = True) -> None:
    """Refuse a checkpoint that a router could not load, without downloading its weights.

    `moeray serve` and `moeray inspect` both take their verdict from here.
    """
    files, spec = model.files, model.spec
    if isinstance(spec, SavedLayerSpec):
        files.fetch()  # it is small, and the hub reads headers only from files of the usual names
    else:
        load_tokenizer(files.folder)
        read_sampling_defaults(files.folder)
    if tensors:
        verify(Checkpoint.outline(files), spec)


def fix_version(model: ServedModel) -> ServedModel:
    """`model` with the version of its files that is to be served, downloaded if need be."""
    pinned = PinnedCheckpoint(CheckpointVersion.take(model.files))
    with pinned.metadata_folder() as folder:
        if read_spec(folder).with_format(model.spec.experts.format) != model.spec:
            raise StartupError(f"{model.files.folder / 'config.json'} changed during the start.")
    return replace(model, version=pinned.version)
