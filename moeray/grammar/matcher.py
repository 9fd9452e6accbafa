"""The engine's end of the connection to one grammar's worker."""

import math
import select
import socket
import time
from contextlib import suppress

from moeray.errors import InvalidRequest
from moeray.grammar.protocol import ANSWER, EVERY_ANSWER, FAILED, TOKEN

_OVER_BUDGET = "it is too complex, and ran out of its time or memory"


class Matcher:
    """One request's compiled grammar. It has a mask of the allowed tokens for each answer.

    One thread uses it at a time, but any may close it. Only `has_mask` waits, and only if asked to.
    """

    def __init__(self, connection: socket.socket, vocab_size: int) -> None:
        self._connection = connection
        self._reply_bytes = ANSWER.size + 4 * math.ceil(vocab_size / 32)  # in 32-bit words
        self._readable = select.poll()
        self._readable.register(connection, select.POLLIN)
        self._unsent = bytearray()
        self._received = bytearray()
        self._masks: dict[int, bytes | None] = {}  # None while the worker computes it
        self._failure: str | None = None
        connection.setblocking(False)

    @property
    def is_over_budget(self) -> bool:
        return self._failure == _OVER_BUDGET

    def advance(self, answer: int, token: int) -> None:
        """Have the worker start on the mask for the token after this one."""
        self._masks[answer] = None
        self._unsent += TOKEN.pack(answer, token)
        self._send()

    def has_mask(self, answer: int, timeout: float = 0.0) -> bool:
        """Whether `mask` can be called: the mask has come, or the grammar has failed."""
        deadline = time.monotonic() + timeout
        while self._failure is None and self._mask(answer) is None:
            self._send()
            if not self._readable.poll(1000 * max(deadline - time.monotonic(), 0)):
                return False
            self._receive()
        return True

    def mask(self, answer: int) -> bytes:
        """Returns a bit for each token, lowest first. Raises if the grammar has failed."""
        mask = self._mask(answer)
        if mask is None:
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
        received = self._received
        data = b""
        with suppress(ConnectionError):
            data = self._connection.recv(4 * self._reply_bytes)
        received += data
        failed = ANSWER.pack(FAILED)
        while len(received) >= self._reply_bytes and not received.startswith(failed):
            (answer,) = ANSWER.unpack_from(received)
            self._masks[answer] = bytes(received[ANSWER.size : self._reply_bytes])
            del received[: self._reply_bytes]
        if not data:  # the worker has ended
            reason = received[ANSWER.size :].decode(errors="replace")
            self._failure = reason if received.startswith(failed) else _OVER_BUDGET
