"""`moeray generate --input`: many prompts at once, with the results in order."""

import io
import json
import sys
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, fields
from itertools import chain
from pathlib import Path
from typing import Any

from rich.progress import MofNCompleteColumn, Progress

from moeray import (
    Client,
    Generation,
    InvalidRequest,
    MoerayError,
    Overloaded,
    Unauthenticated,
    Unavailable,
)
from moeray.client.options import Prompt
from router_service.cli.batch_lines import Line
from router_service.cli.terminal import remark, remarks

Json = dict[str, Any]

_AT_ONCE = 64
_AHEAD = 1024  # how far the others may get past a slow prompt
_PATIENCE_SECONDS = 600  # for a place in a full queue
_RESULT_NAMES = {"line", "error", *(field.name for field in fields(Generation))}


def read_lines(path: Path) -> dict[int, str]:
    """Those that are not blank, by number. The path - is standard input."""
    try:
        data = sys.stdin.buffer.read() if path == Path("-") else path.read_bytes()
        text = data.decode(json.detect_encoding(data), "surrogateescape")
    except (OSError, UnicodeError) as error:
        raise InvalidRequest(f"Cannot read {path}: {getattr(error, 'strerror', error)}.") from None
    numbered = enumerate(io.StringIO(text, newline=None), 1)
    lines = {number: line.removesuffix("\n") for number, line in numbered if line.strip()}
    if not lines:
        raise InvalidRequest(f"{path} has no prompts.")
    if _is_json_array(text):
        raise InvalidRequest(
            f"{path} is one JSON array, but each prompt must be JSON on a line of its own. "
            "`jq -c '.[]'` converts it."
        )
    return lines


def _is_json_array(text: str) -> bool:
    try:
        return isinstance(json.loads(text), list)
    except (RecursionError, ValueError):
        return False


def run_batch(client: Client, lines: dict[int, str], chat: bool, defaults: Json) -> int:
    """Prints a line of JSON for each answer. Returns how many lines failed."""
    failures, threads, named = 0, ThreadPoolExecutor(_AT_ONCE), {"id", "custom_id"}

    def results() -> Iterator[list[Json]]:
        pending: deque[Future[list[Json]]] = deque()
        for number, line in lines.items():
            pending.append(threads.submit(_answer, client, number, line, chat, defaults))
            if len(pending) > _AHEAD:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)

    try:
        for result in chain.from_iterable(_with_progress(results(), len(lines))):
            print(json.dumps(result), flush=True)
            for column in sorted(result.keys() - _RESULT_NAMES - named):  # it may be a typo
                remark(f"Line {result['line']}: {column!r:.60} is not an option, and is passed on.")
                named.add(column)
            if "error" in result:
                failures += 1
                remark(f"Line {result['line']}: {result['error']}")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return failures


def _with_progress(results: Iterator[list[Json]], total: int) -> Iterator[list[Json]]:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Results that go to a file must stay there. On a terminal they are drawn above the bar.
    with Progress(*columns, console=remarks, redirect_stdout=sys.stdout.isatty()) as progress:
        yield from progress.track(results, total, description="Answering")


def _answer(client: Client, number: int, text: str, chat: bool, defaults: Json) -> list[Json]:
    start: Json = {"line": number}
    try:
        line = Line.parse(text)
        for name, value in line.columns.items():
            start[f"input_{name}" if name in _RESULT_NAMES else name] = value
        answers = _patiently(client, *line.request(chat, defaults))
    except (Unauthenticated, Unavailable):
        raise  # every other line would fail too
    except MoerayError as error:
        return [start | {"error": str(error)}]
    return [start | _to_json(answer, has_index=len(answers) > 1) for answer in answers]


def _to_json(answer: Generation, has_index: bool) -> Json:
    routed = None if answer.routed_experts is None else answer.routed_experts.tolist()
    always = {"text", "index"} if has_index else {"text"}
    values = asdict(answer) | {"routed_experts": routed}
    return {name: value for name, value in values.items() if value or name in always}


def _patiently(client: Client, prompts: list[Prompt], options: Any) -> list[Generation]:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return client.generate_many(prompts, **options)
        except Overloaded as error:
            if "queue is full" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.5)
