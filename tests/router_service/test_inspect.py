import json
import shutil

import pytest
from safetensors import safe_open
from typer.testing import CliRunner

from moeray.checkpoint.files import ModelFiles, read_json_if_any
from moeray.errors import StartupError
from router_service.cli.main import app
from router_service.planning.preflight import plan_server
from router_service.settings import Settings
from tests.support.specs import write_config
from tests.support.tiny import edit_config


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *map(str, arguments)])


def test_mimo_is_sized_from_its_config(tmp_path):
    write_config("mimo_v2_flash", tmp_path)
    needs = json.loads(inspect(tmp_path, "--actor-memory", "80GB", "--json").stdout)
    assert needs["expert_bytes"] == 3 * 4096 * 2048 + 3 * 32 * 16 * 4
    assert needs["kv_token_bytes"] == 9 * 4 * (192 + 128) * 2
    assert needs["kv_window_bytes"] == 39 * 8 * (192 + 128) * 2 * 129
    assert (needs["actors"], needs["actors_to_survive_loss"]) == (4, 5)
    assert "no weights to check" in inspect(tmp_path).stdout
    assert "5 to serve, 6 to survive losing one" in inspect(tmp_path).stdout
    assert "cannot hold one expert" in inspect(tmp_path, "--actor-memory", "1GB").stdout
    assert "must be a size" in inspect(tmp_path, "--actor-memory", "lots").stderr


def test_experts_in_another_format_than_the_configs_are_unsupported(checkpoints, tmp_path):
    folder = shutil.copytree(checkpoints("fp8_deepseek")[0], tmp_path / "model")
    assert "its tensors match" in inspect(folder).stdout
    edit_config(folder, without=["quantization_config"])
    result = inspect(folder, "--json")
    assert isinstance(result.exception, StartupError)
    assert "stored as fp8, but config.json implies plain" in json.loads(result.stdout)["reason"]


@pytest.mark.parametrize("name", ["fp8_mimo", "fp8_deepseek", "mxfp4_gpt_oss", "granitemoe"])
def test_headers_are_enough_to_check_a_checkpoint(checkpoints, name, monkeypatch):
    folder, headers = checkpoints(name)[0], {}
    for path in folder.glob("*.safetensors"):
        file = safe_open(path, "pt")
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        headers |= {key: (each.get_dtype(), each.get_shape()) for key, each in slices.items()}
    monkeypatch.setattr(ModelFiles, "at_hand", lambda self: None)
    monkeypatch.setattr(ModelFiles, "fetch_headers", lambda self: headers)
    assert "its tensors match" in inspect(folder).stdout
    headers["model.norm.weight"] = "I32", [75]
    assert "stored as I32" in str(inspect(folder).exception)


REMOTE_CODE = {"tokenizer_class": "Own", "auto_map": {"AutoTokenizer": ["own.Own", None]}}


@pytest.mark.parametrize("weights", [True, False])
@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4"}}}, "to NVFP4, as hf_q"),
        ({"quantize_config.json": {"bits": 4}}, "quantised, as quantize_config.json says"),
        ({"config.json": {"quantization": {"bits": 4}}}, "as config.json's quantization says"),
        ({"tokenizer_config.json": REMOTE_CODE, "tokenizer.json": None}, "needs remote code"),
        ({"tokenizer_config.json": REMOTE_CODE, "tokenizer.json": {"model": 1}}, "remote code"),
        ({"tokenizer.json": {"model": 1}}, "tokenizer"),
        ({"generation_config.json": {"temperature": -1}}, "generation_config.json is not valid"),
        ({"generation_config.json": {"eos_token_id": "</s>"}}, "eos_token_id"),
    ],
)
def test_the_verdict_is_that_of_serve(folder, tmp_path, files, reason, weights):
    copy = shutil.copytree(folder, tmp_path / "model")
    for name, changes in files.items():
        content = read_json_if_any(copy / name)
        (copy / name).unlink(missing_ok=True)
        if changes is not None:
            (copy / name).write_text(json.dumps(content | changes))
    with pytest.raises(StartupError, match=reason) as refusal:
        plan_server(Settings(model=str(copy)))
    if not weights:
        (copy / "model.safetensors").unlink()
    verdict = json.loads(inspect(copy, "--json").stdout)
    assert verdict == {"supported": False, "reason": str(refusal.value)}
