"""The link that works between any two nodes: Ray calls, with large arrays in its object store."""

import struct
from types import SimpleNamespace
from typing import Any

import numpy as np
import ray
from numpy.typing import DTypeLike
from ray.exceptions import GetTimeoutError, RayActorError, RayError, RayTaskError

from expert_actors.links.interface import HopInput, LinkError, Reply, ResourceError
from moeray.experts.shard import Shard
from moeray.kernels.interface import Groups, Indices, Rows

# Ray sends smaller values inside the call, where a `put` would only add a round trip.
INLINE_BYTES = 100 * 1024

# A call with one `bytes` each way is a quarter faster than one with tuples. Large arrays are
# NumPy's, which Ray maps instead of copying.
Payload = bytes | Rows
_REQUEST = struct.Struct("3i")  # layer, groups, assignments; then `Groups`, and any inline rows
_RESPONSE = struct.Struct("d56x")  # busy seconds; then the rows


class ObjectStoreLink:
    """The router's end of a link through Ray's calls and its object store.

    Ray pairs each answer with its call, so a late one harms no other hop.
    """

    name = "object-store"

    def __init__(self, actor: Any) -> None:
        self._actor = actor

    def send(self, hop: HopInput, groups: Groups) -> None:
        header = _REQUEST.pack(hop.layer, len(groups.sizes), len(groups.tokens))
        try:
            if hop.stored is None:
                hop.stored = _put_rows(hop)
            hidden, positions = hop.stored
            request = header + groups.sizes.tobytes() + positions[groups.tokens].tobytes()
            arguments = [request + hidden] if isinstance(hidden, bytes) else [request, hidden]
            self._pending = self._actor.run.remote(*arguments)
        except Exception as error:  # Ray raises built-in errors as well as its own
            raise _link_error(error) from None
        self._dtype, self._width = hop.hidden.dtype, hop.hidden.shape[1]

    def receive(self, timeout: float) -> Reply:
        try:
            response = memoryview(ray.get(self._pending, timeout=timeout))
        except Exception as error:
            raise _link_error(error) from None
        finally:
            del self._pending
        rows = _unpack(response[_RESPONSE.size :], self._dtype, self._width)
        return Reply(rows, *_RESPONSE.unpack_from(response))


def answer(shard: Shard, request: bytes, stored: Rows | None) -> Payload:
    """Runs one hop at the actor's end of the link."""
    layer, count, assignments = _REQUEST.unpack_from(request)
    body, end = memoryview(request)[_REQUEST.size :], 4 * (2 * count + assignments)
    indices = _unpack(body[:end], np.int32, 1).ravel()
    groups = Groups(indices[: 2 * count].reshape(-1, 2), indices[2 * count :])
    hidden = _unpack(body[end:] if stored is None else stored, shard.row_type, shard.spec.hidden)
    response = np.empty(_RESPONSE.size + assignments * hidden[0].nbytes, np.uint8)
    out = response[_RESPONSE.size :].view(shard.row_type).reshape(assignments, -1)
    _RESPONSE.pack_into(response.data, 0, shard.run(layer, hidden, groups, out))
    return _pack(response)


def _link_error(error: Exception) -> LinkError:
    """The actor is to blame only if it was late, has died, or failed in its own code."""
    if isinstance(error, GetTimeoutError):
        return LinkError("it did not answer in time")
    cause = error.cause if isinstance(error, RayTaskError) else error
    in_its_code = isinstance(error, RayTaskError) and not isinstance(cause, RayError)
    kind = LinkError if in_its_code or isinstance(error, RayActorError) else ResourceError
    return kind(f"Ray reports {type(cause).__name__}")


def _put_rows(hop: HopInput) -> tuple[Any, Indices]:
    """The rows that the node wants, and where each token is among them."""
    wanted = np.zeros(len(hop.hidden), np.bool_)
    wanted[np.concatenate(hop.wanted)] = True
    rows = _pack(hop.hidden[wanted])
    positions = wanted.cumsum(dtype=np.int32) - 1
    if isinstance(rows, bytes):  # they are few enough to travel inside each call
        return rows, positions
    return ray.put(rows), positions


def _pack(rows: Rows) -> Payload:
    return rows.tobytes() if rows.nbytes < INLINE_BYTES else rows


def _unpack(payload: memoryview | Rows, dtype: DTypeLike, width: int) -> Rows:
    """Ray's objects are read-only. Nothing here writes to them, but they must pass for writable,
    or Numba would compile the kernels a second time in the middle of a request."""
    array = np.frombuffer(payload, dtype).reshape(-1, width)
    interface = array.__array_interface__ | {"data": (array.ctypes.data, False)}
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array))
