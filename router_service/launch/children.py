"""Keeps every process of a private Ray under the launcher, so that none outlives it."""

import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_EXIT_SECONDS = 10


def adopt_orphans() -> None:
    """A descendant whose parent dies, as a raylet's worker may, becomes this process's child."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def reap_children() -> set[int]:
    """The ids of the children that have ended since the last call. This does not block."""
    ended = set()
    with suppress(ChildProcessError):  # there are none at all
        while pid := os.waitpid(-1, os.WNOHANG)[0]:
            ended.add(pid)
    return ended


@contextmanager
def killing_new_descendants() -> Iterator[None]:
    """Kills what the block started, and waits until that has let go of its ports and memory.

    Earlier children stay, such as the `tee` of a shell's `2> >(tee log)`.
    """
    adopt_orphans()
    launcher = psutil.Process()
    earlier = set(launcher.children())
    try:
        yield
    finally:
        deadline = time.monotonic() + _EXIT_SECONDS
        while (children := set(launcher.children()) - earlier) and time.monotonic() < deadline:
            for child in children:  # its own children are adopted, and come next
                with suppress(psutil.NoSuchProcess):
                    child.kill()
            time.sleep(0.01)
            reap_children()
