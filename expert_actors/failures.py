"""Turns what Ray reports about another process into an error for the user."""

from ray.exceptions import RayError, RayTaskError

from moeray.errors import MoerayError


def explain(error: BaseException) -> MoerayError:
    cause = _cause(error)
    if isinstance(cause, MoerayError):
        return cause
    return MoerayError(f"The pool failed with {type(cause).__name__}: {cause}".partition("\n")[0])


def is_foreseen(error: BaseException) -> bool:
    """Whether it comes from the machine, the cluster or the user. Otherwise it is a bug."""
    return isinstance(_cause(error), MoerayError | RayError | OSError | MemoryError)


def _cause(error: BaseException) -> BaseException:
    return error.cause if isinstance(error, RayTaskError) else error
