"""Triton's cache of compiled kernels, made to compile again where a file is damaged or missing."""

import json
import os
from pathlib import Path

from triton.runtime.cache import FileCacheManager

from moeray.kernels.cache_files import read_intact, writable_folder, write_checked
from moeray.machine import kernel_cache


def use_checked_cache() -> None:
    """Triton reads these variables at each compilation. A user's own manager is left in place."""
    wanted = Path(os.environ.get("TRITON_CACHE_DIR") or kernel_cache() / "triton")
    os.environ["TRITON_CACHE_DIR"] = str(writable_folder(wanted))
    os.environ.setdefault("TRITON_CACHE_MANAGER", f"{__name__}:{CheckedCache.__name__}")


class CheckedCache(FileCacheManager):  # type: ignore[misc]
    """The files of one kernel. Triton's own manager takes any file that exists for a good one."""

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
