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
from router_service.cli.terminal import print_note, stderr_console

Json = dict[str, Any]

_CONCURRENCY = 64
_MAX_PENDING = 1024  # how far the others may get past a slow prompt
_RETRY_SECONDS = 600
_RESULT_NAMES = {"line", "error", *(field.name for field in fields(Generation))}


def read_lines(path: Path) -> dict[int, str]:
    """Returns the lines that are not blank, by number. The path - is standard input."""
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
    failures = 0
    known_columns = {"id", "custom_id"}
    threads = ThreadPoolExecutor(_CONCURRENCY)

    def results() -> Iterator[list[Json]]:
        pending: deque[Future[list[Json]]] = deque()
        for number, line in lines.items():
            pending.append(threads.submit(_answer_line, client, number, line, chat, defaults))
            if len(pending) > _MAX_PENDING:
                yield pending.popleft().result()
        yield from (each.result() for each in pending)

    try:
        for result in chain.from_iterable(_with_progress(results(), len(lines))):
            print(json.dumps(result), flush=True)
            new_columns = result.keys() - _RESULT_NAMES - known_columns
            for column in sorted(new_columns):  # it may be a misspelt option
                print_note(
                    f"Line {result['line']}: {column!r:.60} is not an option, and is passed on."
                )
                known_columns.add(column)
            if "error" in result:
                failures += 1
                print_note(f"Line {result['line']}: {result['error']}")
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return failures


def _with_progress(results: Iterator[list[Json]], total: int) -> Iterator[list[Json]]:
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    # Results that go to a file must stay there. On a terminal they are drawn above the bar.
    with Progress(
        *columns, console=stderr_console, redirect_stdout=sys.stdout.isatty()
    ) as progress:
        yield from progress.track(results, total, description="Answering")


def _answer_line(client: Client, number: int, text: str, chat: bool, defaults: Json) -> list[Json]:
    """Returns a result for each of the line's answers, or one with its error."""
    common: Json = {"line": number}
    try:
        line = Line.parse(text)
        for name, value in line.columns.items():
            if name in _RESULT_NAMES:
                name = f"input_{name}"
            common[name] = value
        prompts, options = line.request(chat, defaults)
        answers = _generate_with_retries(client, prompts, options)
    except (Unauthenticated, Unavailable):
        raise  # every other line would fail too
    except MoerayError as error:
        return [common | {"error": str(error)}]
    return [common | _to_json(answer, has_index=len(answers) > 1) for answer in answers]


def _to_json(answer: Generation, has_index: bool) -> Json:
    """Returns the answer's fields, without the empty ones."""
    routed = None if answer.routed_experts is None else answer.routed_experts.tolist()
    always = {"text", "index"} if has_index else {"text"}
    values = asdict(answer) | {"routed_experts": routed}
    return {name: value for name, value in values.items() if value or name in always}


def _generate_with_retries(client: Client, prompts: list[Prompt], options: Any) -> list[Generation]:
    """Generates, and tries again for as long as the server's queue is full."""
    deadline = time.monotonic() + _RETRY_SECONDS
    while True:
        try:
            return client.generate_many(prompts, **options)
        except Overloaded as error:
            if "queue is full" not in str(error) or time.monotonic() > deadline:
                raise
            time.sleep(0.5)
