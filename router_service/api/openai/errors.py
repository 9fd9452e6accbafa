"""Errors in OpenAI's format."""

from http import HTTPStatus
from typing import Any

from starlette.responses import JSONResponse

_HEADERS = {
    HTTPStatus.UNAUTHORIZED: {"WWW-Authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"Retry-After": "1"},
}


def error_body(status: HTTPStatus, message: str, code: str | None = None) -> dict[str, Any]:
    kind = "invalid_request_error" if status < 500 else "server_error"
    code = code or status.name.lower()
    return {"error": {"message": message, "type": kind, "param": None, "code": code}}


def error_response(status: HTTPStatus, message: str, code: str | None = None) -> JSONResponse:
    return JSONResponse(error_body(status, message, code), status, _HEADERS.get(status))
