"""Files of compiled code: where they can be written, and whether they are still as written.

Damaged machine code may load and then crash or compute nonsense, so each file has a checksum.
"""

import hashlib
import logging
import os
import secrets
import stat
import tempfile
from contextlib import suppress
from functools import cache
from pathlib import Path

logger = logging.getLogger(__name__)


@cache
def writable_folder(wanted: Path) -> Path:
    """Returns `wanted`, or a private temporary folder if `wanted` cannot be written to."""
    try:
        wanted.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=wanted, buffering=0) as probe:
            probe.write(b"\0")  # a full disk still has room for an empty file
    except OSError as error:
        spare = _spare_folder()
        logger.warning("Cannot write to %s (%s). Kernels go to %s.", wanted, error.strerror, spare)
        return spare
    return wanted


def read_intact(path: Path) -> bytes | None:
    """The content of `path`, unless it is missing or is not what `write_checked` wrote."""
    with suppress(OSError):
        content = path.read_bytes()
        if _checksum_path(path).read_bytes() == _checksum(content):
            return content
    return None


def write_checked(path: Path, content: bytes) -> None:
    """Writes `path` and its checksum. No reader ever sees a part of either."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for target, data in (path, content), (_checksum_path(path), _checksum(content)):
        draft = target.with_name(f"{secrets.token_hex(8)}.tmp")
        try:
            draft.write_bytes(data)
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)


def _checksum(content: bytes) -> bytes:
    return hashlib.sha256(content).hexdigest().encode()


def _checksum_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.sha256")


def _spare_folder() -> Path:
    """Finds a temporary folder that no other user can write to, since its content gets run."""
    folder = Path(tempfile.gettempdir(), f"moeray-kernels-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()
    private = found.st_uid == os.getuid() and not found.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
    if private and stat.S_ISDIR(found.st_mode):
        return folder
    return Path(tempfile.mkdtemp(prefix=f"{folder.name}-"))
