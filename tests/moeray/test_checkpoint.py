import os
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file

from moeray.checkpoint.config import read_end_tokens, read_spec
from moeray.checkpoint.files import ModelFiles
from moeray.checkpoint.layout import verify
from moeray.checkpoint.tensors import Checkpoint
from moeray.errors import StartupError
from tests.support.tiny import edit_config


@pytest.fixture
def copy(folder, tmp_path):
    return shutil.copytree(folder, tmp_path / "model")


def check(folder):
    verify(Checkpoint.open(folder), read_spec(folder))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "qwen3_next"}, "'qwen3_next', is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act, 'gelu'"),
        ({"quantization_config": {"quant_method": "gptq"}}, "quantization_config"),
        (
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}},
            "rope_type, 'dynamic'",
        ),
        ({"hidden_size": "wide"}, "config.json is not valid"),
        ({"num_attention_heads": 0}, "config.json is not valid"),
        ({"num_key_value_heads": 4}, "config.json is not valid"),
        ({"num_experts_per_tok": 9}, "config.json is not valid"),
        ({"num_experts_per_tok": 0}, "config.json is not valid"),
        ({"intermediate_size": 38}, r"input_linear.weight has shape \[8, 74, 75\]"),
        ({"num_hidden_layers": 3}, "has no tensor model.layers.2"),
        ({"num_hidden_layers": 1}, "does not account for, such as 'model.layers.1"),
    ],
)
def test_a_config_that_would_run_wrongly_is_refused_by_name(copy, changes, message):
    edit_config(copy, **changes)
    with pytest.raises(StartupError, match=message):
        check(copy)


def test_a_dense_model_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(StartupError, match="'llama', is dense"):
        read_spec(tmp_path)


@pytest.mark.parametrize("kept", [0, 5, 500, -1])
def test_a_truncated_file_is_named(copy, kept):
    path = copy / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(StartupError, match=r"model\.safetensors is truncated"):
        check(copy)


def test_a_missing_shard_is_named(model, tmp_path):
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    check(tmp_path)
    missing = sorted(tmp_path.glob("*.safetensors"))[1]
    missing.unlink()
    with pytest.raises(StartupError, match=f"no file .*{missing.name}"):
        check(tmp_path)


def test_integer_weights_are_refused(copy):
    tensors = load_file(copy / "model.safetensors")
    tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(StartupError, match=r"lm_head\.weight is stored as torch\.int8"):
        check(copy)


@pytest.mark.parametrize(
    ("content", "message"), [(None, "Cannot read"), ("{", "not valid JSON"), ("[]", "JSON object")]
)
def test_an_unreadable_config_is_named(tmp_path, content, message):
    if content:
        (tmp_path / "config.json").write_text(content)
    with pytest.raises(StartupError, match=message):
        read_spec(tmp_path)


def test_a_config_saved_on_windows_reads_the_same(folder, copy):
    path = copy / "config.json"
    path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_spec(copy) == read_spec(folder)


def test_end_tokens_come_from_both_configs(copy):
    (copy / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    assert read_end_tokens(copy) == {0, 5, 6}


def test_a_path_that_is_no_folder_is_refused(folder):
    with pytest.raises(StartupError, match="neither a folder nor"):
        ModelFiles.find("/no/such/folder")
    with pytest.raises(StartupError, match="is a file"):
        ModelFiles.find(str(folder / "config.json"))


@pytest.mark.slow
def test_a_new_process_on_another_node_looks_in_its_own_cache(tmp_path):
    script = """
from pathlib import Path
from moeray.checkpoint.files import ModelFiles
print(ModelFiles("some/model", Path("elsewhere"), "0" * 40).at_hand())
"""
    variables = os.environ | {"HF_HUB_CACHE": str(tmp_path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=variables) == b"None\n"
