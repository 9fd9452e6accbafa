"""Translates Ray's errors, for the supervisor and for the user."""

from ray.exceptions import OutOfMemoryError, RayActorError, RayError, RayTaskError

from expert_actors.pool.errors import (
    ActorLost,
    ActorOutOfMemory,
    ActorRaised,
    ClusterError,
    user_error,
)
from moeray.errors import MoerayError


def cluster_error(error: RayError) -> ClusterError:
    if isinstance(error, RayTaskError):
        cause = error.cause
        return ActorRaised(ClusterError(cause) if isinstance(cause, RayError) else cause)
    if isinstance(error, OutOfMemoryError):
        return ActorOutOfMemory(error)
    if isinstance(error, RayActorError):
        return ActorLost(error)
    return ClusterError(error)


def explain(error: BaseException) -> MoerayError:
    """Any error, Ray's included, as the user should see it."""
    return user_error(cluster_error(error) if isinstance(error, RayError) else error)
