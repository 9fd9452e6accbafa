"""Lets the processes of a node open the files that others of them have open.

A file that was deleted or replaced lives on while a process has it open, and /proc leads to it.
Each process lists what it has in a file in memory, which the others find there by its name.
"""

import json
import os
import stat
import weakref
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO


class OpenFiles:
    """This process's descriptors for a `group` of files, by name. They close with this object."""

    def __init__(self, group: str) -> None:
        self._title = f"moeray-checkpoint-{group}"
        self._listing = os.memfd_create(self._title)
        self._descriptors: dict[str, int] = {}
        weakref.finalize(self, _close, self._listing, self._descriptors)

    def get(self, name: str) -> int | None:
        return self._descriptors.get(name)

    def keep(self, name: str, file: int) -> None:
        """Keeps a duplicate of `file`. A name keeps its descriptor, so the listing stays true."""
        if name in self._descriptors:
            os.dup2(file, self._descriptors[name], inheritable=False)
        else:
            kept = self._descriptors[name] = os.dup(file)
            os.write(self._listing, json.dumps([name, kept]).encode() + b"\n")

    def of_others(self) -> dict[str, list[Path]]:
        """For each name, paths to what the node's other processes have open under it.

        A process can end, and its id pass to another, so the caller must check what it opens.
        """
        paths = defaultdict(list)
        for listing in self._other_listings():
            with suppress(OSError, TypeError, ValueError), open_regular(listing) as lines:
                for name, descriptor in map(json.loads, lines):
                    paths[name].append(listing.with_name(str(descriptor)))
        return paths

    def _other_listings(self) -> Iterator[Path]:
        title = f"memfd:{self._title} (deleted)"
        own = Path(f"/proc/{os.getpid()}/fd/{self._listing}")
        for process in (path for path in Path("/proc").iterdir() if path.name.isdigit()):
            with suppress(OSError):  # it has ended, or is another user's
                for link in (process / "fd").iterdir():
                    with suppress(OSError):
                        if link.readlink().name == title and link != own:
                            yield link


def open_regular(path: Path) -> BinaryIO:
    """Opens `path` only if it is a regular file, because opening a pipe or a device has effects."""
    found = os.open(path, os.O_PATH)
    try:
        if not stat.S_ISREG(os.fstat(found).st_mode):
            raise FileNotFoundError(path)
        return path_to(found).open("rb")
    finally:
        os.close(found)


def path_to(file: int) -> Path:
    """A path by which this process can open `file` again, even if it has been deleted."""
    return Path(f"/proc/self/fd/{file}")


def _close(listing: int, descriptors: dict[str, int]) -> None:
    for file in listing, *descriptors.values():
        os.close(file)
