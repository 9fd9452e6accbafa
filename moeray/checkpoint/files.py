"""Finds the files that a model needs, in a folder or on the Hugging Face hub."""

import json
import os
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from moeray.checkpoint import hub
from moeray.errors import StartupError

LAYER_TYPE = "moeray_layer"  # the model_type of what `moeray.nn.MoE` saves
INDEX_FILE = "model.safetensors.index.json"
_SOLE_FILE = "model.safetensors"

# Files in which a quantiser says what it did, beside config.json or instead of it.
QUANTISATION_FILES = "hf_quant_config.json", "quantize_config.json", "quant_config.json"
VOCABULARY_FILES = "tokenizer.json", "tokenizer.model", "vocab.json", "tiktoken.model"
_BEFORE_TOKENIZER_JSON = *VOCABULARY_FILES[1:], "merges.txt"
_BEFORE_ADDED_TOKENS_DECODER = "special_tokens_map.json", "added_tokens.json"
# Patterns for every file that is read, other than the weights.
METADATA_FILES = [
    "config.json",
    "generation_config.json",
    INDEX_FILE,
    *QUANTISATION_FILES,
    "tokenizer.json",
    "tokenizer_config.json",
    *_BEFORE_TOKENIZER_JSON,
    *_BEFORE_ADDED_TOKENS_DECODER,
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
]


@dataclass(frozen=True)
class ModelFiles:
    """A checkpoint that any node can find. One that is cached is used without asking the hub."""

    name: str  # as the user gave it
    folder: Path
    revision: str | None = None  # the hub's commit; None for a user's own folder

    @classmethod
    def find(cls, name: str, revision: str | None = None) -> "ModelFiles":
        """Locates `name`. From the hub this takes the config and the tokenizer, but no weights."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            if revision:
                raise StartupError(f"--revision is for a model on the hub. {name!r} is a folder.")
            return cls(name, folder.resolve())
        if folder.exists():
            raise StartupError(f"{name!r} is a file. Give the folder that has config.json.")
        folder = _fetch_metadata(name, revision)
        return cls(name, folder, revision=folder.name)

    def local_folder(self) -> Path | None:
        """The folder on this node, however few of the files it has."""
        # Another node's path may lead into another user's home, where `Path.is_dir` would raise.
        if self.revision is None or os.path.isdir(self.folder):  # noqa: PTH112
            return self.folder
        return hub.cached_snapshot(self.name, self.revision)

    def at_hand(self) -> Path | None:
        """The folder with the whole checkpoint, if this node has it."""
        folder = self.local_folder()
        if folder is None or self.revision is None:
            return folder
        lacking = _lacking_metadata(self.name, folder) or _absent(folder, weight_files(folder))
        return None if lacking else folder

    def fetch(self) -> Path:
        """Returns the folder with the whole checkpoint, downloading it if need be."""
        if folder := self.at_hand():
            return folder
        known = self.local_folder()
        with _naming_lacking(known, _absent(known, weight_files(known)) if known else []):
            # The index comes first. Without a listing, nothing shows that a cache lacks it.
            folder = hub.download(self.name, self.revision, METADATA_FILES)
            return hub.download(self.name, self.revision, weight_files(folder))

    def fetch_headers(self) -> hub.Headers:
        return hub.fetch_headers(self.name, self.revision)


def metadata_files(folder: Path, offered: Collection[str] | None = None) -> list[str]:
    """The names of the files that are needed beside the weights.

    They are chosen from `offered`, or else from what `folder` has. A tokenizer's older files are
    left out where transformers reads a newer one instead.
    """
    if offered is None:
        found = (path for pattern in METADATA_FILES for path in folder.glob(pattern))
        offered = [str(path.relative_to(folder)) for path in found if path.is_file()]
    names = {name for name in offered if any(fnmatchcase(name, each) for each in METADATA_FILES)}
    if "tokenizer.json" in names:
        names -= {*_BEFORE_TOKENIZER_JSON}
    if "added_tokens_decoder" in read_json_if_any(folder / "tokenizer_config.json"):
        names -= {*_BEFORE_ADDED_TOKENS_DECODER}
    return sorted(names)


def weight_files(folder: Path) -> list[str]:
    """The names of the safetensors files, whether or not they are there."""
    return sorted({*read_index(folder).values()}) or [sole_file(folder)]


def read_index(folder: Path) -> dict[str, str]:
    """Reads which file has each tensor. The result is empty if there is only one file."""
    path = folder / INDEX_FILE
    index = read_json(path).get("weight_map") if path.exists() else {}
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise StartupError(f"{path} has no weight_map from tensors to files.")
    return index


def sole_file(folder: Path) -> str:
    """The name of the file that has all the tensors, in a checkpoint without an index."""
    config = read_json_if_any(folder / "config.json")
    return str(config.get("weights")) if config.get("model_type") == LAYER_TYPE else _SOLE_FILE


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}.") from None
    if not isinstance(content, dict):
        raise StartupError(f"{path} does not hold a JSON object.")
    return content


def read_json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _fetch_metadata(name: str, revision: str | None) -> Path:
    """Returns the cache's folder with all but the weights. A partial one keeps its commit."""
    folder = hub.cached_snapshot(name, revision)
    if folder is None:
        return hub.download(name, revision, METADATA_FILES)
    if lacking := _lacking_metadata(name, folder):
        with _naming_lacking(folder, lacking):
            return hub.download(name, folder.name, METADATA_FILES)
    if _may_lack_metadata(name, folder):
        with suppress(hub.HubError):
            return hub.download(name, folder.name, METADATA_FILES)
    return folder


@contextmanager
def _naming_lacking(folder: Path | None, lacking: list[str]) -> Iterator[None]:
    """Adds to a failure of the hub what it was needed for."""
    try:
        yield
    except hub.HubError as error:
        if not lacking:
            raise
        more = f" and {len(lacking) - 3} more files" if len(lacking) > 3 else ""
        raise hub.HubError(f"{error} {folder} lacks {', '.join(lacking[:3])}{more}.") from None


def _lacking_metadata(name: str, folder: Path) -> list[str]:
    """The needed files that the cache's `folder` is known, or else very likely, to lack."""
    if (listing := hub.cached_listing(name, folder.name)) is not None:
        return _absent(folder, metadata_files(folder, listing))
    if read_json_if_any(folder / "config.json").get("model_type") == LAYER_TYPE:
        return []
    vocabulary = next((each for each in VOCABULARY_FILES if (folder / each).exists()), None)
    return _absent(folder, ["config.json", "tokenizer_config.json", vocabulary or "tokenizer.json"])


def _may_lack_metadata(name: str, folder: Path) -> bool:
    """Whether a file that most models have is absent, with no listing to say if this one does."""
    if hub.cached_listing(name, folder.name) is not None:
        return False
    usual = ["generation_config.json"]
    if "chat_template" not in read_json_if_any(folder / "tokenizer_config.json"):
        usual.append("chat_template.jinja")
    return bool(_absent(folder, usual))


def _absent(folder: Path, names: list[str]) -> list[str]:
    return [name for name in names if not (folder / name).exists()]
