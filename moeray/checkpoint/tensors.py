"""Reads tensors by name from a checkpoint's safetensors files, or from their headers alone."""

import hashlib
import zlib
from collections.abc import Callable, Collection, Mapping
from functools import cache, partial
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from moeray.checkpoint.files import ModelFiles, read_index, sole_file
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.errors import StartupError
from moeray.model.spec import SavedLayerSpec

FLOATS = torch.bfloat16, torch.float16, torch.float32
_HEADER_TYPES = {
    "BF16": torch.bfloat16,
    "F16": torch.float16,
    "F32": torch.float32,
    "F8_E4M3": torch.float8_e4m3fn,
    "U8": torch.uint8,
}


TensorSlice = tuple[str, int | None]  # a tensor's name, and the expert if it has several stacked


class Checkpoint:
    """A checkpoint's tensors by name. It checks each one's shape, and notes which were read."""

    def __init__(self, name: str, names: Collection[str], get: Callable[[str], Tensor]) -> None:
        self.names = names
        self._read_so_far: set[TensorSlice] = set()
        self._name = name
        self._get = get

    @staticmethod
    def open(folder: Path, saved: SavedLayerSpec | None = None) -> "Checkpoint":
        """Opens whatever `folder` has now. With `saved`, it opens that save and no later one."""
        sole = saved.file if saved else sole_file(folder)
        return Checkpoint(
            str(folder), *_map_files(folder, read_index(folder), sole, folder.joinpath)
        )

    @staticmethod
    def outline(files: ModelFiles) -> "Checkpoint":
        """Gives tensors of the right shapes and types without a download. Values mean nothing."""
        if folder := files.at_hand():
            return Checkpoint.open(folder)
        headers = files.fetch_headers()
        return Checkpoint(files.name, headers, partial(_stand_in, headers))

    def __contains__(self, name: str) -> bool:
        return name in self.names

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensor(name).shape)

    def read(
        self,
        name: str,
        *shape: int,
        types: tuple[torch.dtype, ...] = FLOATS,
        expert: int | None = None,
    ) -> Tensor:
        """Returns a view of the file, so copy what you keep.

        The tensor must have `shape` and one of `types`. `expert` indexes its first axis.
        """
        tensor = self._tensor(name)
        if tensor.shape != shape:
            raise StartupError(
                f"{name} has shape {list(tensor.shape)}, but config.json implies {list(shape)}."
            )
        if tensor.dtype not in types:
            raise StartupError(f"{name} is stored as {tensor.dtype}, which is not supported here.")
        self._read_so_far.add((name, expert))
        return tensor if expert is None else tensor[expert]

    def refuse_unread(self, harmless: Callable[[str], bool] = lambda name: False) -> None:
        """Raises if a tensor has not been read, since the model may then not be what it seems."""
        read = {name for name, _ in self._read_so_far}
        if unread := [name for name in {*self.names} - read if not harmless(name)]:
            raise StartupError(
                f"The checkpoint has {len(unread)} tensors that config.json does not "
                f"account for, such as {min(unread)!r}."
            )

    def _tensor(self, name: str) -> Tensor:
        if name not in self.names:
            raise StartupError(f"The checkpoint in {self._name} has no tensor {name}.")
        return self._get(name)


class ServedCheckpoint(Checkpoint):
    """The tensors of a pinned version. Nothing that was read may be served before `confirm`."""

    def __init__(self, pinned: PinnedCheckpoint) -> None:
        folder, sole = pinned.version.source.folder, pinned.version.weight_files[0]
        self._pinned = pinned
        self._index, get = _map_files(folder, pinned.index, sole, pinned.path)
        super().__init__(str(folder), self._index, get)

    def confirm(self) -> None:
        """Raises unless all that was read since the last call had the version's bytes.

        Reads are compared as a whole, so every process must call this after the same ones.
        """
        parts, self._read_so_far = sorted(self._read_so_far), set()
        for file in sorted({self._index[name] for name, _ in parts}):
            own = [part for part in parts if self._index[part[0]] == file]
            key = hashlib.sha256(repr(own).encode()).hexdigest()[:16]
            self._pinned.confirm(file, key, partial(self._checksum, own))

    def _checksum(self, parts: list[TensorSlice]) -> str:
        """Takes a CRC, which is twice as fast as a hash. This guards against mishaps only."""
        checksum = 0
        for name, expert in parts:
            tensor = self._get(name) if expert is None else self._get(name)[expert]
            checksum = zlib.crc32(tensor.view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"


def _map_files(
    folder: Path, index: Mapping[str, str], sole: str, locate: Callable[[str], Path]
) -> tuple[Mapping[str, str], Callable[[str], Tensor]]:
    """Returns the file of each tensor, and a getter. Without an index all are in `sole`.

    Files are mapped as they are needed, so only the parts that are used get read.
    """
    files = cache(lambda name: _open(locate(name), folder / name))
    index = index or dict.fromkeys(files(sole).keys(), sole)

    def get(name: str) -> Tensor:
        try:
            tensor: Tensor = files(index[name]).get_tensor(name)
        except SafetensorError as error:
            raise StartupError(f"Cannot read {name} from {index[name]}: {error}") from None
        return tensor

    return index, get


def _open(located: Path, path: Path) -> safe_open:
    """Opens the file at `located`. Errors name `path`, by which the user knows it."""
    try:
        return safe_open(located, "pt")
    except FileNotFoundError:
        raise StartupError(f"The checkpoint has no file {path}.") from None
    except (OSError, SafetensorError) as error:
        raise StartupError(
            f"{path} is truncated or damaged ({error}). Delete it and fetch it again."
        ) from None


def _stand_in(headers: Mapping[str, tuple[str, list[int]]], name: str) -> Tensor:
    kind, shape = headers[name]
    if kind not in _HEADER_TYPES:
        raise StartupError(f"{name} is stored as {kind}, which is not supported.")
    return torch.empty((), dtype=_HEADER_TYPES[kind]).expand(shape)
