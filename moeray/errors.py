"""Errors whose message is meant for the user, and the status that each has on the wire."""

import logging
from http import HTTPStatus

from grpc import StatusCode


class MoerayError(Exception):
    """The base of all errors whose message is written for the user."""

    grpc_status = StatusCode.INTERNAL
    http_status = HTTPStatus.INTERNAL_SERVER_ERROR
    code: str | None = None  # OpenAI's, where clients act on one


class InvalidRequest(MoerayError):
    """The request is wrong, and sending it again will not help."""

    grpc_status = StatusCode.INVALID_ARGUMENT
    http_status = HTTPStatus.BAD_REQUEST


class ContextLengthExceeded(InvalidRequest):
    """The prompt leaves no room for an answer.

    LiteLLM recognises this error by the words of its message, and LangChain by its code.
    """

    code = "context_length_exceeded"

    def __init__(self, prompt_tokens: int, max_model_len: int) -> None:
        if prompt_tokens > max_model_len:
            length = "more"
        else:
            length = "that many, which leaves no room for an answer"
        super().__init__(
            f"This model's maximum context length is {max_model_len} tokens, and the prompt has "
            f"{length}. Shorten the prompt."
        )


class Unauthenticated(MoerayError):
    """The key is missing or wrong."""

    grpc_status = StatusCode.UNAUTHENTICATED
    http_status = HTTPStatus.UNAUTHORIZED


class NotFound(MoerayError):
    """The request names something that the server does not have."""

    grpc_status = StatusCode.NOT_FOUND
    http_status = HTTPStatus.NOT_FOUND


class Refused(MoerayError):
    """The pool cannot be changed in this way as it stands."""

    grpc_status = StatusCode.FAILED_PRECONDITION
    http_status = HTTPStatus.CONFLICT


class Overloaded(MoerayError):
    """The server's queue is full, or the message is larger than it accepts."""

    grpc_status = StatusCode.RESOURCE_EXHAUSTED
    http_status = HTTPStatus.TOO_MANY_REQUESTS


class Unavailable(MoerayError):
    """The server, or an expert that the request needs, cannot be reached."""

    grpc_status = StatusCode.UNAVAILABLE
    http_status = HTTPStatus.SERVICE_UNAVAILABLE


class Timeout(MoerayError):
    """The caller's deadline passed."""

    grpc_status = StatusCode.DEADLINE_EXCEEDED
    http_status = HTTPStatus.GATEWAY_TIMEOUT


class StartupError(MoerayError):
    """The server cannot start with this model, these settings or this machine."""


def from_grpc_status(status: StatusCode, message: str) -> MoerayError:
    """Returns the error that a server raised when it sent `status`."""
    for kind in (
        InvalidRequest,
        Unauthenticated,
        NotFound,
        Refused,
        Overloaded,
        Unavailable,
        Timeout,
    ):
        if kind.grpc_status == status:
            return kind(message)
    return MoerayError(message)


def presentable(error: Exception) -> MoerayError:
    """Returns the error to show a client. An unexpected one is logged, and only named."""
    if isinstance(error, MoerayError):
        return error
    logging.getLogger("moeray").error("A request failed.", exc_info=error)
    return MoerayError(f"moeray failed with {type(error).__name__}. Its log has the details.")
