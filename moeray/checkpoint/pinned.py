"""Keeps a process to one version of a checkpoint, whatever becomes of the folder.

| What happens to a file       | What keeps the version                                         |
|------------------------------|----------------------------------------------------------------|
| It is replaced or deleted    | It stays open, and a new process opens it through an older one |
| It is touched or copied      | Its fingerprint, and then the checksums of what is loaded      |
| A small one is overwritten   | The config, the index and the tokenizer are copied into memory |
| Weights are overwritten      | Nothing can. They are refused by name, until they are back     |
"""

import filecmp
import os
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Protocol

from moeray.checkpoint.files import INDEX_FILE, read_index
from moeray.checkpoint.open_files import OpenFiles, open_regular, path_to
from moeray.checkpoint.version import CheckpointVersion, Stamp
from moeray.errors import StartupError

_SAME, _DIFFERENT = "same", "different"


class CheckpointChanged(StartupError):
    """A file of the version that is being served is no longer to be had."""


class Findings(Protocol):
    """A key-value store of what all of a server's processes have learned of its files.

    For a single process, a dict will do.
    """

    def get(self, key: str, /) -> str | None: ...
    def setdefault(self, key: str, value: str, /) -> str: ...
    def __setitem__(self, key: str, value: str, /) -> None: ...


class PinnedCheckpoint:
    """The files of `version`, as this process has them open. It is for one thread at a time."""

    def __init__(
        self, version: CheckpointVersion, findings: Findings | None = None, read_once: bool = False
    ) -> None:
        """If each part is only `read_once`, no checksums are taken for later reads to compare."""
        self.version = version
        self._read_once = read_once
        self.findings: Findings = {} if findings is None else findings
        self._open = OpenFiles(version.id)

    def pin(self, names: Collection[str] | None = None, folder: Path | None = None) -> list[str]:
        """Opens what this node has of `names`, or of all the files. Returns the names it lacks."""
        wanted = self.version.files if names is None else names
        lacking = [name for name in wanted if not self._is_pinned(name)]
        if not lacking:
            return []
        others, folder = self._open.of_others(), folder or self.version.source.local_folder()
        for name in list(lacking):
            paths = list(others.get(name, []))
            if folder:
                paths.append(folder / name)
            if any(self._pin_from(name, path) for path in paths):
                lacking.remove(name)
        return lacking

    def fetch(self, names: Collection[str] | None = None) -> list[str]:
        """Like `pin`, but what the node lacks of a model from the hub is downloaded."""
        if lacking := self.pin(names):
            return self.pin(lacking, self.version.source.fetch())
        return []

    def require(self, names: Collection[str] | None = None) -> None:
        """Like `fetch`, but raises `CheckpointChanged` if any file is still lacking."""
        if lacking := self.fetch(names):
            raise self._refusal(lacking[0])

    def is_shared(self) -> bool:
        """Whether another process of this node has any of the files open."""
        return bool(self._open.of_others())

    def has_replaced_files(self) -> bool:
        """Whether this process has any file open that the folder no longer has."""
        folder = self.version.source.local_folder() or self.version.source.folder
        for name, identity in self.version.files.items():
            same = os.path.samefile if identity.has_weights else filecmp.cmp
            try:
                if (file := self._open.get(name)) and not same(path_to(file), folder / name):
                    return True
            except OSError:
                return True
        return False

    def path(self, name: str) -> Path:
        """Where this process reads that file. `confirm` must follow the reading of weights."""
        self.require([name])
        return path_to(self._descriptor(name))

    @cached_property
    def index(self) -> dict[str, str]:
        """The file of each tensor. It is kept, because parsing a large index would hold up hops."""
        with self._copies({INDEX_FILE} & {*self.version.files}) as folder:
            return read_index(folder)

    @contextmanager
    def metadata_folder(self) -> Iterator[Path]:
        """A temporary folder with this version's config and tokenizer, and no weights."""
        with self._copies(self.version.metadata_files) as folder:
            yield folder

    def confirm(self, name: str, part: str, checksum: Callable[[], str]) -> None:
        """Checks that `part` of a file, which has just been read, had this version's bytes.

        The first process to read a part records its checksum, and later ones compare theirs. That
        is skipped where both read the very file that the version was taken from.
        """
        file, key = self._descriptor(name), f"{name} {part}"
        is_original = Stamp.of(file) == self.version.files[name].stamp
        if is_original and self.findings.get(f"{key} in the original"):
            return
        own = "" if self._read_once else checksum()
        if not self._is_of_version(name, file):  # it was written to during the read
            raise self._refusal(name)
        if self.findings.setdefault(key, own) != own:
            self.findings[_stamp_key(name, Stamp.of(file))] = _DIFFERENT
            raise self._refusal(name)
        if is_original:
            self.findings[f"{key} in the original"] = _SAME

    def _descriptor(self, name: str) -> int:
        file = self._open.get(name)
        assert file is not None
        return file

    def _is_pinned(self, name: str) -> bool:
        if (file := self._open.get(name)) is None:
            return False
        return not self.version.files[name].has_weights or self._is_of_version(name, file)

    def _is_of_version(self, name: str, file: int) -> bool:
        """Whether a file of weights is this version's. Each state of it is sampled only once."""
        identity, stamp = self.version.files[name], Stamp.of(file)
        if stamp == identity.stamp:
            return True
        if verdict := self.findings.get(key := _stamp_key(name, stamp)):
            return verdict == _SAME
        verdict = _SAME if identity.is_content_of(file) else _DIFFERENT
        return self.findings.setdefault(key, verdict) == _SAME

    def _pin_from(self, name: str, path: Path) -> bool:
        identity = self.version.files[name]
        with suppress(OSError), open_regular(path) as file:
            if Stamp.of(file.fileno()).size != identity.stamp.size:
                return False
            if identity.has_weights:
                if matches := self._is_of_version(name, file.fileno()):
                    self._open.keep(name, file.fileno())
                return matches
            with os.fdopen(os.memfd_create("moeray-metadata"), "wb") as copy:
                shutil.copyfileobj(file, copy)
                copy.flush()
                if matches := identity.is_content_of(copy.fileno()):
                    self._open.keep(name, copy.fileno())
                return matches
        return False

    @contextmanager
    def _copies(self, names: Collection[str]) -> Iterator[Path]:
        self.require(names)
        with tempfile.TemporaryDirectory(prefix="moeray-metadata-") as folder:
            for name in names:
                Path(folder, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(self.path(name), Path(folder, name))
            yield Path(folder)

    def _refusal(self, name: str) -> CheckpointChanged:
        source = self.version.source
        path = (source.local_folder() or source.folder) / name
        problem = (
            f"{path} is not the file that the server started with"
            if os.access(path, os.F_OK)
            else f"The checkpoint has no file {path}"
        )
        return CheckpointChanged(
            f"{problem}, on {os.uname().nodename}. Put the first one there, or restart the server "
            "to serve what the folder has now."
        )


def _stamp_key(name: str, stamp: Stamp) -> str:
    return f"{name} {tuple(stamp)}"
