"""Formats the log, and carries it from Ray's workers to the terminal of `moeray serve`.

Each worker has a file among Ray's logs. Workers on the launcher's machine also write each line to
a named pipe, which the launcher copies to its own standard error.
"""

import fcntl
import logging
import os
import select
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from logging.handlers import RotatingFileHandler
from pathlib import Path

LEVEL_VARIABLE = "MOERAY_LOG_LEVEL"
PIPE_VARIABLE = "MOERAY_INTERNAL_LOG_PIPE"
FOLDER_VARIABLE = "MOERAY_INTERNAL_LOG_FOLDER"

_LOGGERS = "moeray", "expert_actors", "router_service"
_PIPE_BYTES = 1 << 20  # some thousands of lines, which is the most that Linux allows by default
_FLUSH_SECONDS = 1
_FILE_BYTES = 32 << 20


class LineFormatter(logging.Formatter):
    """Writes a record as one line. Only a traceback follows it, indented.

    Control characters are escaped, so that a client's text can neither forge a line nor drive
    the terminal.
    """

    default_msec_format = "%s.%03d"

    def format(self, record: logging.LogRecord) -> str:
        lines = [f"{self.formatTime(record)} {record.levelname} {record.getMessage()}"]
        if record.exc_info:
            lines += [f"  {line}" for line in self.formatException(record.exc_info).splitlines()]
        return "\n".join(map(_escape, lines))


class PipeHandler(logging.Handler):
    """Writes to the launcher's pipe. When that is full it drops the record, and never waits."""

    def __init__(self, path: Path) -> None:
        self._pipe = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
        self._dropped = 0
        super().__init__()
        self.setFormatter(LineFormatter())

    def emit(self, record: logging.LogRecord) -> None:
        try:
            if self._dropped:
                text = f"{self._dropped} records are only in Ray's logs: this output was not read."
                self._write(logging.makeLogRecord({"msg": text, "levelname": "WARNING"}))
                self._dropped = 0
            self._write(record)
        except OSError:
            self._dropped += 1
        except Exception:
            self.handleError(record)

    def _write(self, record: logging.LogRecord) -> None:
        """Up to PIPE_BUF bytes are written whole or not at all, and never mix with another's."""
        for line in self.format(record).splitlines():
            fitting = line.encode()[: select.PIPE_BUF - 1].decode(errors="ignore")
            os.write(self._pipe, f"{fitting}\n".encode())


def configure_logging(level: str, pipe: str | None = None, folder: str | None = None) -> None:
    """Send this process's records to standard error, and to `pipe` if it is on this machine.

    With a `folder`, a file there takes the place of standard error. Ray would let a worker's grow
    for ever, and nobody else looks after a private Ray's logs.
    """
    handlers: list[logging.Handler] = [logging.StreamHandler(sys.stderr)]
    if folder:
        path = Path(folder, f"moeray-{os.getpid()}.log")
        handlers = [RotatingFileHandler(path, maxBytes=_FILE_BYTES, backupCount=1, delay=True)]
    handlers[0].setFormatter(LineFormatter())
    with suppress(OSError):  # the launcher has ended, or belongs to another user
        if pipe and Path(pipe).is_fifo():
            handlers.append(PipeHandler(Path(pipe)))
    for name in _LOGGERS:
        logger = logging.getLogger(name)
        logger.setLevel(level.upper())
        logger.handlers = list(handlers)
        logger.propagate = False


@contextmanager
def relayed_to_stderr(folder: Path) -> Iterator[Path]:
    """Yields a new named pipe in `folder`, whose lines are copied to standard error."""
    os.mkfifo(path := folder / "log", 0o600)
    pipe = os.open(path, os.O_RDWR)  # being a writer too, it sees no end between two routers
    last_writer = os.open(path, os.O_WRONLY | os.O_NONBLOCK)
    with suppress(PermissionError):  # this user's pipes have taken their quota
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    relay = threading.Thread(target=_relay, args=(pipe,), name="log relay", daemon=True)
    relay.start()
    try:
        yield path
    finally:
        with suppress(BlockingIOError):
            os.write(last_writer, b"\n")
        os.close(last_writer)
        relay.join(_FLUSH_SECONDS)  # it is stuck for good if nobody reads standard error


def _relay(pipe: int) -> None:
    """Copies lines until an empty one. It bypasses `sys.stderr`, whose lock the exit needs."""
    with open(pipe, "rb") as lines:
        for line in iter(lines.readline, b"\n"):
            with suppress(OSError):
                os.write(2, line)


def _escape(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
