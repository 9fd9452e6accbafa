"""Starts, finds and ends a whole pool."""

from typing import Any

import ray

from expert_actors.nodes import ON_HEAD, release_devices
from expert_actors.pinning import open_checkpoint, release_checkpoint
from expert_actors.ray_cluster import SupervisorActor, running_actors
from expert_actors.ray_internals import kv_delete
from expert_actors.table import SUPERVISOR_NAME, PoolSettings
from moeray.checkpoint.served_model import ServedModel


class PoolOwner:
    """Starts a pool's supervisor. The pool lasts as long as this object and its process do."""

    def __init__(self, model: ServedModel, settings: PoolSettings) -> None:
        self._namespace = settings.namespace
        self._checkpoint = open_checkpoint(model)
        self._checkpoint.pin()  # for any process that starts on this node after a file is replaced
        # Ray would take longer to restart it on another node than requests can wait.
        options = ON_HEAD | {"max_restarts": -1, "max_task_retries": -1}
        named = ray.remote(SupervisorActor).options(
            name=SUPERVISOR_NAME, namespace=self._namespace, **options
        )
        self._supervisor: Any = named.remote(model, settings)

    def stop(self) -> None:
        for handle in self._supervisor, *running_actors(self._namespace).values():
            ray.kill(handle)
        release_checkpoint(self._checkpoint.version, self._namespace)
        release_devices(self._namespace)
        kv_delete(self._namespace)  # the supervisor's saved state


def find_supervisor(settings: PoolSettings) -> Any:
    return ray.get_actor(SUPERVISOR_NAME, settings.namespace)
