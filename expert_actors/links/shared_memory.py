"""The link within a node: a buffer that both ends map, and a Unix socket as the doorbell.

The socket carries only a few bytes for each hop, which wake the other end.
"""

import logging
import mmap
import os
import secrets
import select
import socket
import struct
import threading
import time
import weakref
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from expert_actors.links.interface import HopInput, LinkError, Reply, ResourceError
from moeray.experts.shard import Shard
from moeray.kernels.devices import element_type
from moeray.kernels.interface import AnyBackend, Groups, Rows
from moeray.machine import never_preempt
from moeray.model.spec import ExpertSpec

logger = logging.getLogger(__name__)

_ACCEPT_RETRY_SECONDS = 0.05
_GREETING = struct.Struct("q")  # the most tokens in a hop; the buffer's descriptor comes with it
_REQUEST = struct.Struct("5q")  # sequence number, layer, tokens, groups, assignments
_REPLY = struct.Struct("qd")  # sequence number, busy seconds
_CREDENTIALS = struct.Struct("iII")  # pid, uid, gid


@dataclass(frozen=True, eq=False)
class _Views:
    """A hop's arrays."""

    hidden: Rows
    groups: Groups
    out: Rows

    def first(self, tokens: int, groups: int, assignments: int) -> "_Views":
        own = Groups(self.groups.sizes[:groups], self.groups.tokens[:assignments])
        return _Views(self.hidden[:tokens], own, self.out[:assignments])


class _Buffer:
    """Views of the shared file. Unless a GPU pins it, only what hops have used takes memory."""

    def __init__(self, file: int, experts: ExpertSpec, backend: AnyBackend, tokens: int) -> None:
        assignments, dtype = tokens * experts.top_k, element_type(backend.dtype)
        row_bytes = (assignments + tokens) * experts.hidden * dtype.itemsize
        index_start = row_bytes + -row_bytes % 4
        size = index_start + 4 * (assignments + 2 * experts.count)
        os.ftruncate(file, size)
        memory = np.frombuffer(mmap.mmap(file, size), np.uint8)
        backend.device.pin(memory)
        rows = memory[:row_bytes].view(dtype).reshape(-1, experts.hidden)
        indices = memory[index_start:].view(np.int32)
        groups = Groups(indices[assignments:].reshape(-1, 2), indices[:assignments])
        self.views = lru_cache(maxsize=256)(_Views(rows[:tokens], groups, rows[tokens:]).first)


class SharedMemoryLink:
    """The router's end of a link through shared memory.

    Each link has a buffer of its own, so a late actor harms no other hop.
    """

    name = "shared-memory"

    def __init__(
        self, doorbell: str, experts: ExpertSpec, backend: AnyBackend, tokens: int
    ) -> None:
        self._sequence = 0
        try:
            self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            weakref.finalize(self, self._socket.close)
            with os.fdopen(os.memfd_create("moeray-link"), "rb") as file:
                self._buffer = _Buffer(file.fileno(), experts, backend, tokens)
                self._socket.setblocking(False)  # a frozen actor's backlog can fill
                self._socket.connect(doorbell)
                socket.send_fds(self._socket, [_GREETING.pack(tokens)], [file.fileno()])
        except (OSError, MemoryError) as error:
            raise _link_error(error, "it refused the link") from None
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def send(self, hop: HopInput, groups: Groups) -> None:
        extent = len(hop.hidden), len(groups.sizes), len(groups.tokens)
        views = self._buffer.views(*extent)
        views.hidden[...] = hop.hidden
        views.groups.sizes[...], views.groups.tokens[...] = groups.sizes, groups.tokens
        self._sequence, self._out = self._sequence + 1, views.out
        request = _REQUEST.pack(self._sequence, hop.layer, *extent)
        try:
            self._socket.send(request, socket.MSG_NOSIGNAL)
        except OSError as error:
            raise _link_error(error, "it closed the link") from None

    def receive(self, timeout: float) -> Reply:
        try:
            if not self._poll.poll(1000 * timeout):
                raise LinkError("it did not answer in time")
            sequence, busy_seconds = _REPLY.unpack(self._socket.recv(_REPLY.size))
        except (OSError, struct.error) as error:
            raise _link_error(error, "it closed the link") from None
        if sequence != self._sequence:
            raise LinkError("it answered another hop")
        return Reply(self._out, busy_seconds)


def _link_error(error: Exception, actors_fault: str) -> LinkError:
    """The actor's end can cause a broken connection, a full backlog or an empty reply, no more."""
    if isinstance(error, ConnectionError | BlockingIOError | struct.error):
        return LinkError(actors_fault)
    return ResourceError(str(error) or type(error).__name__)


def listen(shard: Shard) -> str:
    """Answers links at the actor's end, on background threads. Returns the socket's address."""
    doorbell = f"\0moeray-{secrets.token_hex(12)}"  # abstract, so that it leaves no file behind
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(doorbell)
    listener.listen()
    threading.Thread(target=_accept, args=(listener, shard), daemon=True).start()
    return doorbell


def _accept(listener: socket.socket, shard: Shard) -> None:
    """Accepts links, and tries again after a lack of descriptors or threads, as routers do."""
    while True:
        try:
            _admit(listener.accept()[0], shard)
        except (OSError, MemoryError, RuntimeError):
            time.sleep(_ACCEPT_RETRY_SECONDS)


def _admit(connection: socket.socket, shard: Shard) -> None:
    with ExitStack() as closing:
        closing.enter_context(connection)
        # An abstract socket has no permissions of its own.
        peer = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        if _CREDENTIALS.unpack(peer)[1] == os.geteuid():
            threading.Thread(target=_serve, args=(connection, shard), daemon=True).start()
            closing.pop_all()


def _serve(connection: socket.socket, shard: Shard) -> None:
    """Answers one link until it closes. A failure closes it, which the router sees at once."""
    never_preempt()  # or waking would push the router off its core before it woke the rest
    try:
        with connection, suppress(ConnectionError):
            _answer(connection, shard)
    except (OSError, MemoryError) as error:
        logger.warning("A router's link failed: %r", error)
    finally:
        shard.clear_captures()


def _answer(connection: socket.socket, shard: Shard) -> None:
    greeting, files, _, _ = socket.recv_fds(connection, _GREETING.size, 1)
    if not files:  # the router has given up, or this process has no descriptor left for it
        return
    with os.fdopen(files[0], "rb") as file:
        tokens = _GREETING.unpack(greeting)
        buffer = _Buffer(file.fileno(), shard.spec.experts, shard.backend, *tokens)
    while request := connection.recv(_REQUEST.size):
        sequence, layer, *extent = _REQUEST.unpack(request)
        views = buffer.views(*extent)
        key = views if len(views.hidden) == 1 else None  # larger hops come in too many shapes
        seconds = shard.run(layer, views.hidden, views.groups, views.out, key)
        connection.send(_REPLY.pack(sequence, seconds), socket.MSG_NOSIGNAL)
