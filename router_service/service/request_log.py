"""One line in the log for each request, and a count of those that failed.

A line has nothing that a client wrote but its request's id. An error's message may quote a prompt.
"""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from http import HTTPStatus

from moeray.results import Generation
from router_service.metrics.requests import RequestMetrics
from router_service.service.garbage import collect_soon

logger = logging.getLogger(__name__)

CLIENT_LEFT = 499  # nginx's status for it
_HEALTH_CHECK = "GET /health"
# These are polled, or called for every layer of every token.
_FREQUENT = {
    "GET /metrics",
    "GET /metrics/targets",
    "gRPC GetStatus",
    "gRPC GetLoad",
    "gRPC Forward",
    "gRPC RunExperts",
}


def request_id(given: str | None = None) -> str:
    """Returns the id that the client or Serve gave, if it is safe to log, or else a new one."""
    if given and re.fullmatch(r"[A-Za-z0-9_.:-]{1,64}", given):
        return given
    return uuid.uuid4().hex


@dataclass
class RequestRecord:
    """The facts for a request's log line, gathered while it runs."""

    id: str = field(default_factory=request_id)
    route: str = ""
    status: int = CLIENT_LEFT  # HTTP's, for gRPC too
    grpc_status: str = ""
    arrived: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0

    def add_delta(self, delta: Generation, counts_prompt: bool) -> None:
        """Counts a delta's tokens. `counts_prompt` is true for one delta of each prompt."""
        if self.first_token_seconds is None:
            self.first_token_seconds = time.perf_counter() - self.arrived
        if counts_prompt:
            self.prompt_tokens += delta.prompt_tokens
            self.cached_tokens += delta.cached_tokens
        self.output_tokens += len(delta.token_ids)

    def __str__(self) -> str:
        line = f"{self.route} id={self.id} status={self.grpc_status or self.status}"
        if self.first_token_seconds is not None:
            line += (
                f" prompt_tokens={self.prompt_tokens} cached_tokens={self.cached_tokens}"
                f" output_tokens={self.output_tokens} ttft={self.first_token_seconds:.3f}s"
            )
        return f"{line} time={time.perf_counter() - self.arrived:.3f}s"


def log_request(record: RequestRecord, metrics: RequestMetrics) -> None:
    """Logs a request that has ended, and counts it if it failed. Call it on the event loop."""
    if record.route == _HEALTH_CHECK:
        level = logging.DEBUG
    elif record.status < HTTPStatus.BAD_REQUEST:
        level = logging.DEBUG if record.route in _FREQUENT else logging.INFO
    else:
        level = logging.INFO if record.status <= CLIENT_LEFT else logging.WARNING
        metrics.record_error(record.status)
        collect_soon()
    logger.log(level, "%s", str(record))
