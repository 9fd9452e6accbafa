"""Finds a model's files, in a folder or on the Hugging Face hub.

The hub's library is imported where it is used, because few of a server's processes need it.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from moeray.errors import StartupError

LAYER_TYPE = "moeray_layer"  # the model_type of what `moeray.nn.MoE` saves
_SOLE_FILE = "model.safetensors"
_TEXT = ["*.json", "*.jinja", "*.txt", "*.model"]
_SUBFOLDERS = ["*/*"]  # they hold other formats of the model, and code


class HubError(StartupError):
    """The hub did not deliver, which says nothing about the model."""


@dataclass(frozen=True)
class ModelFiles:
    """A checkpoint that any node can find. One that is cached is used without asking the hub."""

    name: str  # as the user gave it
    folder: Path
    revision: str | None = None  # the hub's commit; None for a user's own folder

    @classmethod
    def find(cls, name: str) -> "ModelFiles":
        """Locate `name`. From the hub this takes the config and the tokenizer, but no weights."""
        folder = Path(name).expanduser()
        if folder.is_dir():
            return cls(name, folder.resolve())
        if folder.exists():
            raise StartupError(f"{name!r} is a file. Give the folder that has config.json.")
        folder = _cached(name) or _download(name, None, _TEXT)
        return cls(name, folder, revision=folder.name)

    def at_hand(self) -> Path | None:
        """The folder with the whole checkpoint, if this node has it."""
        if self.revision is None or _has_weights(self.folder):
            return self.folder
        folder = _cached(self.name, self.revision)
        return folder if folder and _has_weights(folder) else None

    def fetch(self) -> Path:
        """That folder, downloaded if need be."""
        if folder := self.at_hand():
            return folder
        folder = _download(self.name, self.revision, _TEXT)
        names = [str(path.relative_to(folder)) for path in weight_files(folder)]
        return _download(self.name, self.revision, names)

    def fetch_headers(self) -> dict[str, tuple[str, list[int]]]:
        """Each tensor's type and shape, from the first bytes of its file on the hub."""
        from huggingface_hub import get_safetensors_metadata

        with _asking_hub(self.name):
            files = get_safetensors_metadata(self.name, revision=self.revision).files_metadata
        tensors = (entry for file in files.values() for entry in file.tensors.items())
        return {name: (tensor.dtype, tensor.shape) for name, tensor in tensors}


def read_index(folder: Path) -> dict[str, str]:
    """The file of each tensor. It is empty if there is only one file."""
    path = folder / "model.safetensors.index.json"
    index = read_json(path).get("weight_map") if path.exists() else {}
    if not isinstance(index, dict) or not all(isinstance(name, str) for name in index.values()):
        raise StartupError(f"{path} has no weight_map from tensors to files.")
    return index


def weight_files(folder: Path) -> list[Path]:
    return [folder / name for name in sorted({*read_index(folder).values()} or [sole_file(folder)])]


def sole_file(folder: Path) -> str:
    """Where the tensors are if there is no index."""
    config = read_json(path) if (path := folder / "config.json").exists() else {}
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


def _has_weights(folder: Path) -> bool:
    with suppress(PermissionError):  # another node's path may lead into another user's home
        return all(path.exists() for path in weight_files(folder))
    return False


def _cached(name: str, revision: str | None = None) -> Path | None:
    from huggingface_hub import errors, snapshot_download

    with suppress(errors.HFValidationError, errors.LocalEntryNotFoundError):
        return Path(
            snapshot_download(
                name,
                revision=revision,
                local_files_only=True,
                allow_patterns=_TEXT,
                ignore_patterns=_SUBFOLDERS,
            )
        )
    return None


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    with _asking_hub(name):
        return Path(
            snapshot_download(
                name, revision=revision, allow_patterns=patterns, ignore_patterns=_SUBFOLDERS
            )
        )


@contextmanager
def _asking_hub(name: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.HFValidationError:
        raise StartupError(f"{name!r} is neither a folder nor a model's name on the hub.") from None
    except Exception as error:  # the hub, its HTTP client and the disk share no narrower base
        reason = str(error).strip().partition("\n")[0]
        raise HubError(
            f"{name!r} is not a folder, and cannot be downloaded from the hub: {reason}"
        ) from None
