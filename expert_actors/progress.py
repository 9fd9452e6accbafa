"""How an actor shows that a slow start or a slow load is still moving."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from moeray.checkpoint.files import ModelFiles

_CPU_TICK_SECONDS = 0.1  # a thread that only polls takes minutes to use this much


class Progress:
    """A number that changes while an actor gets on with its work, and stays while that hangs."""

    def __init__(self) -> None:
        self.experts_read = 0
        self._starting_thread: int | None = None
        self._downloads: Path | None = None

    @contextmanager
    def starting(self, files: ModelFiles) -> Iterator[None]:
        """Counts the download of `files`, and the time that this thread computes, as in compiling.

        The download is watched on the disk, because another process may be the one that makes it.
        """
        self._starting_thread = threading.get_native_id()
        self._downloads = _download_folder(files.name) if files.revision else None
        try:
            yield
        finally:
            self._starting_thread = self._downloads = None

    def read(self) -> int:
        return self.experts_read + self._cpu_ticks() + self._downloaded_blocks()

    def _cpu_ticks(self) -> int:
        if not self._starting_thread:
            return 0
        with suppress(OSError):  # a heartbeat must not fail for want of a descriptor
            for thread in psutil.Process().threads():
                if thread.id == self._starting_thread:
                    return int((thread.user_time + thread.system_time) / _CPU_TICK_SECONDS)
        return 0

    def _downloaded_blocks(self) -> int:
        """Counts disk blocks, since a file that is fetched in parallel has its length early."""
        with suppress(OSError):  # it is not there yet, or a file has just got its final name
            if folder := self._downloads:
                return sum(path.stat().st_blocks for path in folder.iterdir())
        return 0


def _download_folder(name: str) -> Path:
    from huggingface_hub.constants import HF_HUB_CACHE
    from huggingface_hub.file_download import repo_folder_name

    return Path(HF_HUB_CACHE, repo_folder_name(repo_id=name, repo_type="model"), "blobs")
