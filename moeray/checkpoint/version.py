"""The identity of one version of a checkpoint, which is taken once, as a server starts.

Reading all of a large checkpoint would take minutes, so a large file is known by samples of each
of its matrices. `pinned.py` makes up for that, by checking every byte that is loaded again.
"""

import hashlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from moeray.checkpoint.files import ModelFiles, metadata_files, weight_files
from moeray.errors import StartupError

WHOLE_FILE_BYTES = 32 << 20  # a file of up to this size is not sampled
_SAMPLE_BYTES = 4096
_LONGEST_HEADER = 100_000_000  # safetensors' own limit


class Stamp(NamedTuple):
    """What the file system says of a file. Any write, rename or `touch` changes it."""

    device: int
    inode: int
    size: int
    modified: int
    changed: int

    @classmethod
    def of(cls, file: int) -> "Stamp":
        found = os.fstat(file)
        return cls(found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns)


@dataclass(frozen=True)
class FileIdentity:
    """What a file of one version is recognised by."""

    stamp: Stamp  # a file that still has it need not be read
    fingerprint: str  # which recognises a copy
    has_weights: bool

    def is_content_of(self, file: int) -> bool:
        same_size = Stamp.of(file).size == self.stamp.size
        return same_size and _fingerprint(file, self.has_weights) == self.fingerprint


@dataclass(frozen=True)
class CheckpointVersion:
    """One version of a checkpoint: plain data by which a process on any node knows its files."""

    source: ModelFiles
    files: Mapping[str, FileIdentity]  # by their names in the folder
    id: str  # random, so two servers of the same files have different ones

    @classmethod
    def take(cls, source: ModelFiles) -> "CheckpointVersion":
        """Identifies the version that `source` has now, downloading it if need be."""
        folder = source.fetch()
        files = {name: _identify(folder / name, False) for name in metadata_files(folder)}
        files |= {name: _identify(folder / name, True) for name in weight_files(folder)}
        return cls(source, files, secrets.token_hex(8))

    @property
    def weight_files(self) -> list[str]:
        return [name for name, file in self.files.items() if file.has_weights]

    @property
    def metadata_files(self) -> list[str]:
        return [name for name, file in self.files.items() if not file.has_weights]


def _identify(path: Path, has_weights: bool) -> FileIdentity:
    try:
        with path.open("rb") as file:
            stamp = Stamp.of(file.fileno())  # first, so that a write from now on outdates it
            return FileIdentity(stamp, _fingerprint(file.fileno(), has_weights), has_weights)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}.") from None


def _fingerprint(file: int, has_weights: bool) -> str:
    size, digest = Stamp.of(file).size, hashlib.sha256()
    spans = [(0, size)]
    if has_weights and size > WHOLE_FILE_BYTES:
        try:
            spans = list(_samples(file, size))
        except (AttributeError, LookupError, TypeError, ValueError):
            return "damaged"
        for start, length in spans:  # so that the disk seeks them all at once
            os.posix_fadvise(file, start, length, os.POSIX_FADV_WILLNEED)
    for start, length in spans:
        digest.update(os.pread(file, length, start))
    return digest.hexdigest()


def _samples(file: int, size: int) -> Iterator[tuple[int, int]]:
    """The start and length of a safetensors file's header, and of a piece of each matrix.

    A fine-tune may change only a few tensors, or only a few of the experts that are stacked in one.
    """
    length = int.from_bytes(os.pread(file, 8, 0), "little")
    if length > min(size, _LONGEST_HEADER):
        raise ValueError("The header is too long.")
    header, data = json.loads(os.pread(file, length, 8)), 8 + length
    header.pop("__metadata__", None)
    yield 0, data
    for tensor in header.values():
        (start, end), shape = tensor["data_offsets"], tensor["shape"]
        if not 0 <= start <= end <= size - data:
            raise ValueError("A tensor lies outside the file.")
        matrices = shape[0] if len(shape) > 2 and 0 < shape[0] <= end - start else 1
        matrix_bytes = (end - start) // matrices
        taken = min(matrix_bytes, _SAMPLE_BYTES)
        for matrix in range(matrices if taken else 0):
            yield data + start + matrix * matrix_bytes + (matrix_bytes - taken) // 2, taken
