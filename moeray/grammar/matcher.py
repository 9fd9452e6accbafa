"""The router's end of the grammar workers."""

import os
import pickle
import select
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from moeray.errors import InvalidRequest
from moeray.grammar import worker
from moeray.grammar.lark import Grammar
from moeray.grammar.worker import ANSWER, EVERY_ANSWER, FAILED, TOKEN, Job

_OVER_BUDGET = "it is too complex, and ran out of its time or memory"
_CHECK_SECONDS = 0.05


class Matcher:
    """One request's grammar, which has a mask of the allowed tokens for each of its answers.

    One thread uses it at a time, but any may close it. Only `has_mask` waits, and only if asked to.
    """

    def __init__(self, connection: socket.socket, vocab_size: int) -> None:
        self._connection = connection
        self._reply_bytes = ANSWER.size + 4 * -(-vocab_size // 32)
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._unsent, self._received = bytearray(), bytearray()
        self._masks: dict[int, bytes | None] = {}  # None while the worker computes it
        self._failure: str | None = None
        connection.setblocking(False)

    @property
    def is_over_budget(self) -> bool:
        return self._failure == _OVER_BUDGET

    def advance(self, answer: int, token: int) -> None:
        """Start on the mask for the token after this one."""
        self._masks[answer] = None
        self._unsent += TOKEN.pack(answer, token)
        self._send()

    def has_mask(self, answer: int, timeout: float = 0.0) -> bool:
        """Whether `mask` can be called."""
        deadline = time.monotonic() + timeout
        while self._failure is None and self._mask(answer) is None:
            self._send()
            if not self._readable.poll(1000 * max(deadline - time.monotonic(), 0)):
                return False
            self._receive()
        return True

    def mask(self, answer: int) -> bytes:
        """A bit for each token, lowest first."""
        if (mask := self._mask(answer)) is None:
            raise InvalidRequest(f"The answer's format cannot be used: {self._failure}")
        return mask

    def close(self) -> None:
        """End the worker. The socket itself closes with its last reference."""
        with suppress(OSError):
            self._connection.shutdown(socket.SHUT_RDWR)

    def __del__(self) -> None:
        self._connection.close()

    def _mask(self, answer: int) -> bytes | None:
        return self._masks.get(answer, self._masks.get(EVERY_ANSWER))

    def _send(self) -> None:
        if self._unsent:
            with suppress(OSError):  # the socket is full, or else `_receive` learns why not
                del self._unsent[: self._connection.send(self._unsent, socket.MSG_NOSIGNAL)]

    def _receive(self) -> None:
        data, received = b"", self._received
        with suppress(ConnectionError):
            data = self._connection.recv(4 * self._reply_bytes)
        received += data
        failed = ANSWER.pack(FAILED)
        while len(received) >= self._reply_bytes and not received.startswith(failed):
            (answer,) = ANSWER.unpack_from(received)
            self._masks[answer] = bytes(received[ANSWER.size : self._reply_bytes])
            del received[: self._reply_bytes]
        if not data:
            reason = received[ANSWER.size :].decode(errors="replace")
            self._failure = reason if received.startswith(failed) else _OVER_BUDGET


class Workers:
    """Starts a worker for each grammar. Their parent starts with the first, and ends with this."""

    def __init__(self, tokenizer_json: str, vocab_size: int, end_tokens: list[int]) -> None:
        self._tokenizer = tokenizer_json, vocab_size, end_tokens
        self._vocab_size = vocab_size
        self._parent: tuple[subprocess.Popen[bytes], socket.socket] | None = None
        self._starting = threading.Lock()
        self._slow_compiles = threading.Semaphore(2)
        # A process inherits its thread's priority, and `compile` is called on threads of a low one.
        self._usual_thread = ThreadPoolExecutor(1)
        self._usual_thread.submit(lambda: None)

    def compile(self, grammar: Grammar, cancelled: threading.Event) -> Matcher:
        """Blocks until the first mask is there, or `cancelled` is set.

        Every grammar gets a short trial at once. Only those that need longer wait for each other.
        """
        matcher = self._start_worker((grammar, True), cancelled)
        if matcher.is_over_budget:
            with self._slow_compiles:
                if not cancelled.is_set():
                    matcher = self._start_worker((grammar, False), cancelled)
        matcher.mask(EVERY_ANSWER)  # raises if it has failed
        return matcher

    def _start_worker(self, job: Job, cancelled: threading.Event) -> Matcher:
        ours, theirs = socket.socketpair()
        with theirs, self._starting:
            if self._parent is None or self._parent[0].poll() is not None:
                self._parent = self._usual_thread.submit(self._start_parent).result()
            socket.send_fds(self._parent[1], [b"\0"], [theirs.fileno()])
        with suppress(ConnectionError):  # the worker has ended, as `has_mask` will find
            ours.sendall(pickle.dumps(job), socket.MSG_NOSIGNAL)
        matcher = Matcher(ours, self._vocab_size)
        while not matcher.has_mask(EVERY_ANSWER, _CHECK_SECONDS):
            if cancelled.is_set():
                matcher.close()
        return matcher

    def _start_parent(self) -> tuple[subprocess.Popen[bytes], socket.socket]:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", worker.__name__],
                stdin=theirs.fileno(),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # or a signal to the server's group would cut its drain
            )
        ours.sendall(pickle.dumps(self._tokenizer), socket.MSG_NOSIGNAL)
        ours.recv(1)
        return process, ours
