"""Turns the signals that ask a server to stop into one orderly exit.

`timeout`, systemd and a closing terminal signal all of a server's processes at once. A private
Ray's processes leave that to the launcher, so that running requests can finish.
"""

import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

STOP_FILE_VARIABLE = "MOERAY_INTERNAL_STOP_FILE"

_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
# Signals this close together are one request to stop: `timeout` sends two, and `uv run` and `make`
# pass on one that their whole group got.
_SAME_REQUEST_SECONDS = 1.0

_first_signal_time = -math.inf


class Terminated(KeyboardInterrupt):
    """The launcher got SIGTERM, after which running requests may finish."""


def interrupt_on_stop_signals() -> None:
    """Has the next stop signal raise KeyboardInterrupt. Later ones must not cut that short."""
    _handle_with(_interrupt)


@contextmanager
def despite_rays_handler() -> Iterator[None]:
    """`ray.init` puts in a SIGTERM handler of its own, which raises SystemExit."""
    try:
        yield
    except SystemExit:
        raise KeyboardInterrupt from None
    interrupt_on_stop_signals()


def ignore_stop_signals() -> None:
    _handle_with(signal.SIG_IGN)


@contextmanager
def stop_signals_blocked() -> Iterator[None]:
    """Processes that start meanwhile keep the signals blocked, and so do all their children."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def tell_workers_of_stop() -> None:
    if stop_file := os.environ.get(STOP_FILE_VARIABLE):
        Path(stop_file).touch()


def end_worker_on_lone_sigterm() -> None:
    """Lets `kill` end one of a private Ray's workers, unless the launcher got the signal too."""

    def watch(stop_file: Path) -> None:
        signal.sigwait({signal.SIGTERM})
        time.sleep(_SAME_REQUEST_SECONDS)
        if not stop_file.exists():
            os._exit(128 + signal.SIGTERM)

    if stop_file := os.environ.get(STOP_FILE_VARIABLE):
        threading.Thread(target=watch, args=(Path(stop_file),), daemon=True).start()


def _interrupt(number: int, frame: FrameType | None) -> None:
    global _first_signal_time
    if time.monotonic() - _first_signal_time < _SAME_REQUEST_SECONDS:
        return
    _first_signal_time = time.monotonic()
    ignore_stop_signals()
    if number == signal.SIGTERM:
        raise Terminated
    raise KeyboardInterrupt


def _handle_with(handler: Any) -> None:
    for number in _SIGNALS:
        if number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN:
            continue  # as under nohup
        signal.signal(number, handler)
