"""Models from the hub, through its own library and a stand-in for its server."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from unittest.mock import Mock

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download, snapshot_download
from typer.testing import CliRunner

from moeray.checkpoint.files import ModelFiles
from moeray.checkpoint.hub import HubError
from moeray.errors import StartupError
from router_service.cli.main import app
from tests.support.hub import running_hub
from tests.support.tiny import edit_config

NAME = "some/model"
WEIGHTS = {"config.json", "generation_config.json", "model.safetensors"}
TOKENIZER = {"tokenizer.json", "tokenizer_config.json", "chat_template.jinja"}


@pytest.fixture
def published(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "published")
    for unneeded in "results.json", "notes.txt", "vocab.json", "pytorch_model.bin":
        (copy / unneeded).write_text("{}")
    return copy


@pytest.fixture
def point_at(monkeypatch, tmp_path):
    """The library reads its variables once, as it is imported."""
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.delenv("HF_TOKEN", raising=False)

    def point(url):
        template = url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", url)

    return point


@pytest.fixture
def hub(published, point_at):
    with running_hub() as hub:
        point_at(hub.url)
        hub.publish(NAME, published)
        yield hub


@pytest.fixture
def unplug(point_at, monkeypatch):
    """The hub's library would pause for 23 s between its tries."""
    monkeypatch.setattr("huggingface_hub.utils._http.time", Mock(wraps=time, sleep=Mock()))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield lambda: point_at(f"http://127.0.0.1:{closed.getsockname()[1]}")


def as_snapshot(names):
    snapshot_download(NAME, allow_patterns=list(names))


def one_by_one(names):
    """As transformers does. This leaves no listing in the cache."""
    for name in names:
        hf_hub_download(NAME, name)


either_cache = pytest.mark.parametrize("fill", [as_snapshot, one_by_one])


def names(folder):
    return {path.name for path in folder.iterdir()}


def inspect(*arguments):
    return CliRunner().invoke(app, ["inspect", *arguments, "--json"])


@either_cache
@pytest.mark.parametrize(
    "cached", [WEIGHTS, TOKENIZER, (WEIGHTS | TOKENIZER) - {"chat_template.jinja"}]
)
def test_partial_cache_is_completed_at_its_own_commit(hub, published, fill, cached):
    fill(cached)
    first, _ = hub.commits[NAME, "main"]
    edit_config(published, rms_norm_eps=0.5)
    hub.publish(NAME, published)
    folder = ModelFiles.find(NAME).fetch()
    assert (folder.name, names(folder) - {"vocab.json"}) == (first, WEIGHTS | TOKENIZER)


@either_cache
def test_cache_with_all_needed_files_is_used_without_asking(hub, fill):
    fill(WEIGHTS | TOKENIZER)
    hub.requests.clear()
    assert names(ModelFiles.find(NAME).fetch()) == WEIGHTS | TOKENIZER
    assert hub.requests == []


def test_model_without_a_tokenizer_is_asked_about_once(hub, published):
    for name in TOKENIZER | {"vocab.json"}:
        (published / name).unlink()
    hub.publish(NAME, published)
    one_by_one(WEIGHTS)
    ModelFiles.find(NAME).fetch()
    hub.requests.clear()
    assert names(ModelFiles.find(NAME).fetch()) == WEIGHTS
    assert hub.requests == []


@either_cache
@pytest.mark.parametrize("lacking", ["tokenizer.json", "model.safetensors"])
def test_without_a_network_the_lacking_file_is_named(hub, unplug, fill, lacking):
    fill((WEIGHTS | TOKENIZER) - {lacking})
    unplug()
    with pytest.raises(HubError, match=f"cannot be reached.* lacks {lacking}"):
        ModelFiles.find(NAME).fetch()


def test_without_a_network_a_file_that_may_not_exist_is_done_without(hub, unplug):
    one_by_one((WEIGHTS | TOKENIZER) - {"generation_config.json"})
    unplug()
    assert "model.safetensors" in names(ModelFiles.find(NAME).fetch())


def test_only_the_files_that_the_index_names_are_downloaded(hub, checkpoints, tmp_path):
    source = shutil.copytree(checkpoints("fp8_mimo")[0], tmp_path / "sharded")
    index = source / "model.safetensors.index.json"
    index.write_text(index.read_text().replace("model_2.", "mtp."))
    (source / "model_2.safetensors").rename(source / "mtp.safetensors")
    wanted = names(source)
    (source / "original").mkdir()
    for unneeded in "model-stale.safetensors", "consolidated.pt", "original/config.json":
        (source / unneeded).write_text("{}")
    hub.publish(NAME, source)
    files = ModelFiles.find(NAME)
    assert files.at_hand() is None
    assert list(files.folder.glob("*.safetensors")) == []
    assert names(files.fetch()) == wanted


def test_each_failure_gets_its_cause(hub, monkeypatch):
    with pytest.raises(HubError, match=r"no model of that name.*spelling.*HF_TOKEN"):
        ModelFiles.find("some/modle")
    with pytest.raises(HubError, match="no branch, tag or commit 'v9'"):
        ModelFiles.find(NAME, "v9")
    hub.gated.add(NAME)
    for _ in range(2):  # the first try leaves a folder in the cache
        with pytest.raises(HubError, match=r"is a gated model.*HF_TOKEN"):
            ModelFiles.find(NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(HubError, match=r"refused the token.*HF_TOKEN"):
        ModelFiles.find(NAME)
    monkeypatch.setenv("HF_TOKEN", hub.token)
    assert "model.safetensors" in names(ModelFiles.find(NAME).fetch())


def test_offline_mode_and_an_unwritable_cache_are_named(hub, published, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(published / "config.json" / "cache"))
    with pytest.raises(HubError, match=r"Cannot store .*HF_HOME"):
        ModelFiles.find(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(HubError, match="HF_HUB_OFFLINE is set"):
        ModelFiles.find(NAME)


def test_inspect_takes_a_revision_and_downloads_no_weights(hub, published, tmp_path):
    edit_config(published, max_position_embeddings=77)
    commit = hub.publish(NAME, published, branch="short")
    assert json.loads(inspect(NAME).stdout)["max_positions"] != 77
    for revision in "short", commit:
        verdict = json.loads(inspect(NAME, "--revision", revision).stdout)
        assert (verdict["max_positions"], verdict["tensors_checked"]) == (77, True)
    assert list((tmp_path / "cache").rglob("*.safetensors")) == []
    with pytest.raises(StartupError, match="--revision is for a model on the hub"):
        ModelFiles.find(str(published), "short")


def test_model_without_safetensors_is_unsupported(hub, published):
    (published / "model.safetensors").unlink()
    hub.publish(NAME, published)
    assert "no readable weights" in json.loads(inspect(NAME).stdout)["reason"]


LAUNCHER = """
import pathlib, subprocess, sys
from router_service.launch.ray_runtime import keep_ray_private

keep_ray_private(pathlib.Path(sys.argv[1]))
worker = "from moeray.checkpoint.files import ModelFiles as M; print(M.find('some/model').fetch())"
subprocess.run([sys.executable, "-c", worker], check=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("given", [{}, {"HF_HOME": "~/.cache/huggingface"}])
def test_saved_token_and_cache_are_found_from_rays_private_home(hub, tmp_path, given):
    hub.gated.add(NAME)
    saved = tmp_path / "home/.cache/huggingface"
    saved.mkdir(parents=True)
    (saved / "token").write_text(hub.token)  # as `hf auth login` does
    variables = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "XDG_"))}
    variables |= {"HOME": tmp_path / "home", "HF_ENDPOINT": hub.url} | given
    variables["HF_HUB_DISABLE_TELEMETRY"] = "1"
    launcher = [sys.executable, "-c", LAUNCHER, tmp_path]
    assert subprocess.check_output(launcher, env=variables, text=True).startswith(str(saved))
