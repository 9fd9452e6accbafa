"""Memory that is taken from the system as it is written, and can be given back in parts."""

import math
import mmap
from contextlib import suppress

import numpy as np
from numpy.typing import DTypeLike


class Arena:
    """An array in a mapping of its own, so that the memory of its rows can be released."""

    def __init__(self, shape: tuple[int, ...], dtype: DTypeLike) -> None:
        size = math.prod(shape) * np.dtype(dtype).itemsize
        self._memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        with suppress(OSError):  # Linux may be built without huge pages
            self._memory.madvise(mmap.MADV_HUGEPAGE)
        self.array = np.frombuffer(self._memory, dtype).reshape(shape)

    def give_back(self, rows: range) -> None:
        """Releases the memory of `rows`, which may then read as zeros."""
        start, end = (row * self.array.strides[0] for row in (rows.start, rows.stop))
        start, end = start + -start % mmap.PAGESIZE, end - end % mmap.PAGESIZE
        if start < end:
            self._memory.madvise(mmap.MADV_DONTNEED, start, end - start)
