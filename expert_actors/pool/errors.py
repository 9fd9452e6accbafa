"""How calls to the cluster fail, and what the user is told of that."""

from moeray.errors import MoerayError


class ClusterError(Exception):
    """A call to an actor or to the cluster failed. `cause` is the error that lies behind it."""

    def __init__(self, cause: BaseException) -> None:
        super().__init__(cause)
        self.cause = cause


class ActorLost(ClusterError):
    """The actor has died, or cannot be reached."""


class ActorOutOfMemory(ClusterError):
    """The cluster killed the actor, because its node ran out of memory."""


class ActorRaised(ClusterError):
    """The actor's own code raised `cause`. The actor lives on."""


def user_error(error: BaseException) -> MoerayError:
    """The error as the user should see it: one of our own, or else a line that names it."""
    while isinstance(error, ClusterError):
        error = error.cause
    if isinstance(error, MoerayError):
        return error
    return MoerayError(f"The pool failed with {type(error).__name__}: {error}".partition("\n")[0])


def is_foreseen(error: BaseException) -> bool:
    """Whether it comes from the machine, the cluster or the user. Otherwise it is a bug."""
    cause = error.cause if isinstance(error, ActorRaised) else error
    return isinstance(cause, MoerayError | ClusterError | OSError | MemoryError)
