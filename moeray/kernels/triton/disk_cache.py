"""Triton's cache of compiled kernels, made to compile again where a file is damaged or missing."""

import json
import os
from pathlib import Path

import triton
from triton.runtime.cache import FileCacheManager

from moeray.kernels.cache_files import read_intact, writable_folder, write_checked
from moeray.machine import kernel_cache


def use_checked_cache() -> None:
    """Makes Triton use `CheckedCache`, unless the user has chosen a manager.

    This may be a user's own process, so the environment must stay as it is. Triton copies a knob
    there if it is a string, such as the cache's folder, but not if it is a class.
    """
    if triton.knobs.cache.manager_class is None:
        triton.knobs.cache.manager_class = CheckedCache


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """The files of one kernel. Triton's own manager takes any file that exists for a good one."""

    def __init__(self, key: str, override: bool = False, dump: bool = False) -> None:
        if override or dump:  # Triton's debugging aids have folders of their own
            super().__init__(key, override, dump)
            return
        wanted = Path(os.environ.get("TRITON_CACHE_DIR") or kernel_cache() / "triton")
        self.key = key
        self.cache_dir = str(writable_folder(wanted) / key)

    def has_file(self, filename: str) -> bool:
        return read_intact(Path(self.cache_dir, filename)) is not None

    def get_group(self, filename: str) -> dict[str, str] | None:
        """The path of each file that one compilation wrote, if all of them are intact."""
        listing = read_intact(Path(self.cache_dir, f"{filename}.group"))
        names = json.loads(listing) if listing else []
        if names and all(map(self.has_file, names)):
            return {name: str(Path(self.cache_dir, name)) for name in names}
        return None

    def put_group(self, filename: str, group: dict[str, str]) -> str:
        return self.put(json.dumps(list(group)), f"{filename}.group")

    def put(self, data: object, filename: str, binary: bool = True) -> str:
        """As in Triton, the type of `data` decides how it is written, and `binary` does not."""
        path = Path(self.cache_dir, filename)
        write_checked(path, data if isinstance(data, bytes) else str(data).encode())
        return str(path)
