"""What every HTTP request passes on its way to a route."""

import ipaddress
from contextlib import suppress
from dataclasses import dataclass
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from router_service.api.openai.errors import error_response
from router_service.metrics.requests import RequestMetrics
from router_service.service.request_log import CLIENT_LEFT, RequestRecord, log_request, request_id
from router_service.settings import Settings

# No page on the internet can have such a name.
_LOCAL_NAMES = ".localhost", ".host.docker.internal", ".host.containers.internal"


@dataclass
class LogRequests:
    """Middleware that gives each request a `request.state.record`, and logs it at the end."""

    app: ASGIApp
    metrics: RequestMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        record = RequestRecord(request_id(Headers(scope=scope).get("x-request-id")))
        scope.setdefault("state", {})["record"] = record
        status = CLIENT_LEFT

        async def send_and_record(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
            elif not message.get("more_body") and record.status == CLIENT_LEFT:
                record.status = status  # unless a stream has ended in an error
            await send(message)

        try:
            return await self.app(scope, receive, send_and_record)
        except Exception:
            record.status = HTTPStatus.INTERNAL_SERVER_ERROR
            raise
        finally:
            # Log the route's pattern, because the path itself is text that the client wrote.
            path = getattr(scope.get("route"), "path_format", "-")
            record.route = f"{scope['method']:.10} {path}"
            log_request(record, self.metrics)


@dataclass
class RefuseWebPages:
    """Middleware that keeps the pages a user visits from using a server that has no key.

    A browser names a page that calls another site in `Origin`. A page can also point its own name
    at 127.0.0.1, and then that name is in `Host`.
    """

    app: ASGIApp
    settings: Settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_open = scope["type"] == "http" and not self.settings.api_key
        if is_open and (header := self._foreign_header(Headers(scope=scope))):
            message = (
                f"The request's {header} is not this server's. To let a web page or a proxy use "
                "it, name that in --allowed-origins, or set --api-key."
            )
            return await error_response(HTTPStatus.FORBIDDEN, message)(scope, receive, send)
        return await self.app(scope, receive, send)

    def _foreign_header(self, headers: Headers) -> str | None:
        """Returns the name of the header that points to another site, if one does."""
        allowed = self.settings.origins
        if "*" in allowed:
            return None
        host = headers.get("host", "localhost").lower()
        origin = headers.get("origin")
        if origin and origin.lower() not in (*allowed, f"http://{host}", f"https://{host}"):
            return "Origin"
        if self.settings.allow_open_access or self._is_own_host(host):
            return None
        return "Host"

    def _is_own_host(self, host: str) -> bool:
        names = {self.settings.host.lower(), *(urlsplit(o).hostname for o in self.settings.origins)}
        with suppress(ValueError):
            name = urlsplit(f"//{host}").hostname or ""
            if name in names or f".{name}".endswith(_LOCAL_NAMES):
                return True
            address = ipaddress.ip_address(name)
            return address.is_loopback or address.is_unspecified
        return False
