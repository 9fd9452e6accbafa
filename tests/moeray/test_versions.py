"""A process reads the version that the server started with, or refuses. It never reads another."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace

import pytest
import torch

from moeray.checkpoint import version
from moeray.checkpoint.config import read_spec
from moeray.checkpoint.experts import read_expert
from moeray.checkpoint.pinned import CheckpointChanged, PinnedCheckpoint
from moeray.checkpoint.tensors import ServedCheckpoint
from tests.support.tiny import save
from tests.support.versions import pinned, rename_over, tuned


@pytest.fixture(autouse=True)
def sampled(monkeypatch):
    """Treat the tiny files as large ones are."""
    monkeypatch.setattr(version, "WHOLE_FILE_BYTES", 0)


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


@pytest.fixture
def weights(copy):
    return copy / "model.safetensors"


def newcomer(first):
    """A process that starts later on the same node."""
    return PinnedCheckpoint(first.version, first.findings)


def on_other_node(first, folder):
    """A process that cannot see the first one's descriptors, and has `folder` at that path."""
    source = replace(first.version.source, folder=folder)
    return PinnedCheckpoint(replace(first.version, source=source, id=folder.name), first.findings)


def load(process):
    checkpoint = ServedCheckpoint(process)
    tensors = {n: checkpoint.read(n, *checkpoint.shape(n)).tolist() for n in checkpoint.names}
    checkpoint.confirm()
    return tensors


def one_value(name, tensor):
    """A change that no sample covers."""
    if name == "model.embed_tokens.weight":
        tensor[0, 0] += 1


def delete(path, content):
    path.unlink()


def replace_folder(path, content):
    shutil.copytree(path.parent.rename(path.parent.with_name("old")), path.parent)
    path.write_bytes(content)


@pytest.mark.parametrize("put", [rename_over, delete, replace_folder])
def test_replaced_weights_are_reached_through_an_older_process(copy, weights, put):
    first = pinned(copy)
    expected = load(first)
    put(weights, tuned(weights, one_value))
    second = newcomer(first)
    assert load(second) == expected
    third = newcomer(first)
    del first
    assert load(third) == expected
    assert third.has_replaced_files()


def test_without_an_older_process_they_are_refused_by_name(copy, weights):
    first = pinned(copy)
    rename_over(weights, tuned(weights))
    with pytest.raises(CheckpointChanged, match=f"{weights} is not the file that the server"):
        load(first)
    weights.unlink()
    with pytest.raises(CheckpointChanged, match=f"has no file {weights}"):
        load(first)


@pytest.mark.parametrize("put_back", [rename_over, lambda path, first: path.write_bytes(first)])
@pytest.mark.parametrize("change", [one_value, lambda name, tensor: tensor.neg_()])
def test_overwritten_weights_are_refused_until_they_are_back(copy, weights, change, put_back):
    first, content, times = pinned(copy), weights.read_bytes(), weights.stat()
    expected = load(first)
    weights.write_bytes(tuned(weights, change))
    os.utime(weights, ns=(times.st_atime_ns, times.st_mtime_ns))
    for process in first, newcomer(first):
        with pytest.raises(CheckpointChanged, match=str(weights)):
            load(process)
    put_back(weights, content)
    with suppress(CheckpointChanged):  # a rename gets the spoilt file one more try
        load(first)
    assert load(newcomer(first)) == load(first) == expected


def test_weights_overwritten_during_their_first_read_are_refused(copy, weights):
    checkpoint, other = ServedCheckpoint(pinned(copy)), tuned(weights)
    checkpoint.read("model.norm.weight", 75)
    weights.write_bytes(other)
    with pytest.raises(CheckpointChanged, match=str(weights)):
        checkpoint.confirm()


def test_a_touch_or_a_copy_changes_nothing(copy, weights, tmp_path):
    first = pinned(copy)
    expected = load(first)
    assert not first.has_replaced_files()
    os.utime(weights, (1, 1))
    assert load(first) == expected
    weights.write_bytes(weights.read_bytes())
    assert load(newcomer(first)) == expected
    assert load(on_other_node(first, shutil.copytree(copy, tmp_path / "there"))) == expected


def test_a_copy_with_one_other_expert_is_refused_before_anything_is_read(copy, tmp_path):
    def one_expert(name, tensor):
        if name.endswith("1.block_sparse_moe.output_linear.weight"):
            tensor[2] *= 2

    there = shutil.copytree(copy, tmp_path / "there")
    rename_over(there / "model.safetensors", tuned(there / "model.safetensors", one_expert))
    assert on_other_node(pinned(copy), there).pin() == ["model.safetensors"]


@pytest.mark.parametrize("copy_is_read_first", [False, True])
def test_a_copy_with_one_other_value_is_not_mixed_in(copy, tmp_path, copy_is_read_first):
    first, there = pinned(copy), shutil.copytree(copy, tmp_path / "there")
    rename_over(there / "model.safetensors", tuned(there / "model.safetensors", one_value))
    processes = [first, on_other_node(first, there)]
    load(processes.pop(copy_is_read_first))
    with pytest.raises(CheckpointChanged, match=r"model\.safetensors"):
        load(processes.pop())


def test_shards_and_small_files_keep_their_first_content(model, tmp_path):
    folder = save(model, tmp_path, max_shard_size="100KB")
    first = pinned(folder)
    first.require()
    expected = load(first)
    small = {p.name: p.read_bytes() for p in folder.iterdir() if p.suffix != ".safetensors"}
    one, two, *_ = sorted(folder.glob("*.safetensors"))
    one.replace(two)
    for name in [*small, "special_tokens_map.json"]:
        (folder / name).write_text("overwritten")
    assert load(newcomer(first)) == expected
    with newcomer(first).metadata_folder() as kept:
        assert {path.name: path.read_bytes() for path in kept.iterdir()} == small


@pytest.mark.parametrize("name", ["fp8_mimo", "mxfp4_gpt_oss", "gpt_oss", "granitemoe"])
def test_each_expert_is_checked_by_its_own_bytes(checkpoints, tmp_path, name):
    folder = checkpoints(name)[0]
    first, spec = pinned(folder), read_spec(folder)
    there = on_other_node(first, shutil.copytree(folder, tmp_path / "there"))
    values = []
    for process, experts in (first, [0, 1]), (there, [1]):
        checkpoint = ServedCheckpoint(process)
        for expert in experts:
            weights = read_expert(checkpoint, spec, 0, expert)
            checkpoint.confirm()
        values.append(weights.down.expand())
    assert torch.equal(*values)
    assert len([key for key in first.findings if key.endswith("in the original")]) >= 2
