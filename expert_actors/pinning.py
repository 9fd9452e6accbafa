"""Keeps every node of a pool to the version of the checkpoint that the server started with.

A replaced file lasts only while some process has it open. On the head the pool's owner sees to
that. Any other node gets a keeper, so that the files outlive the node's only actor or router.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import GetTimeoutError

from expert_actors.nodes import live_nodes
from expert_actors.ray_internals import HEAD_RESOURCE, kv_delete, kv_get, kv_put
from expert_actors.table import SUPERVISOR_NAME
from moeray.checkpoint.pinned import PinnedCheckpoint
from moeray.checkpoint.served_model import ServedModel
from moeray.checkpoint.version import CheckpointVersion

_KEEPER_PREFIX = "checkpoint-keeper-"
_CHECK_SECONDS = 5
_START_SECONDS = 20  # a keeper that takes longer is not waited for
# How long a keeper of replaced files waits for an actor to return. It keeps an idle machine up.
_UNUSED_SECONDS = 300


@dataclass(frozen=True)
class ClusterFindings:
    """Implements `Findings` in Ray's key-value store, which outlives any process of the pool."""

    prefix: str

    @classmethod
    def of(cls, version: CheckpointVersion) -> "ClusterFindings":
        return cls(f"moeray-checkpoint-{version.id}/")

    def get(self, key: str) -> str | None:
        value = kv_get(self.prefix + key)
        return value.decode() if value else None

    def setdefault(self, key: str, value: str) -> str:
        existed = kv_put(self.prefix + key, value.encode(), overwrite=False)
        if existed:
            return self.get(key) or value
        return value

    def __setitem__(self, key: str, value: str) -> None:
        kv_put(self.prefix + key, value.encode())

    def clear(self) -> None:
        kv_delete(self.prefix, by_prefix=True)


class CheckpointKeeper:
    """A Ray actor that does nothing but have the files open."""

    def __init__(self, model: ServedModel, namespace: str) -> None:
        self._checkpoint = open_checkpoint(model)
        self._pinning = threading.Lock()
        threading.Thread(target=self._end_when_unneeded, args=(namespace,), daemon=True).start()

    def pin(self) -> None:
        with self._pinning:
            self._checkpoint.pin()

    def _end_when_unneeded(self, namespace: str) -> None:
        unused_seconds = 0
        while not pool_has_ended(namespace):
            time.sleep(_CHECK_SECONDS)
            with self._pinning:
                if self._checkpoint.is_shared():
                    unused_seconds = 0
                    continue
                unused_seconds += _CHECK_SECONDS
                if unused_seconds > _UNUSED_SECONDS or not self._checkpoint.has_replaced_files():
                    break
        os._exit(0)


def open_checkpoint(model: ServedModel) -> PinnedCheckpoint:
    """The served version, with nothing pinned yet."""
    assert model.version, "a plan has one"
    return PinnedCheckpoint(model.version, ClusterFindings.of(model.version))


@contextmanager
def keeping_on_this_node(model: ServedModel, namespace: str) -> Iterator[None]:
    """Has the node's keeper pin this process's files. A new keeper starts during the block."""
    node, pinned = ray.get_runtime_context().get_node_id(), []
    if HEAD_RESOURCE not in live_nodes()[node]:
        keeper_class: Any = ray.remote(CheckpointKeeper).options(
            name=f"{_KEEPER_PREFIX}{node}",
            namespace=namespace,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            label_selector={"ray.io/node-id": node},
        )
        pinned.append(keeper_class.remote(model, namespace).pin.remote())
    yield
    if pinned:
        ray.wait(pinned, timeout=_START_SECONDS)


def release_checkpoint(version: CheckpointVersion, namespace: str) -> None:
    """Ends the keepers, and forgets the findings."""
    for node in live_nodes():
        with suppress(ValueError):  # it has none
            ray.kill(ray.get_actor(f"{_KEEPER_PREFIX}{node}", namespace))
    ClusterFindings.of(version).clear()


def pool_has_ended(namespace: str) -> bool:
    """Ray knows the name of a supervisor that is restarting, and forgets it once it never will."""
    try:
        ray.get_actor(SUPERVISOR_NAME, namespace)
    except ValueError:
        return True
    except GetTimeoutError:
        pass
    return False
