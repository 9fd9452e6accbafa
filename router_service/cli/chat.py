"""`moeray chat`."""

import signal
import sys
from collections.abc import Generator
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from moeray import Generation, InvalidRequest, Overloaded
from router_service.cli.connection import connected
from router_service.cli.flags import Model, OptionalServer, Seed, Temperature
from router_service.cli.terminal import print_note, show_delta


def chat(
    model: Model = None,
    server: OptionalServer = None,
    system: Annotated[str | None, typer.Option(help="A system message.")] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in an answer.")
    ] = None,
    temperature: Temperature = None,
    seed: Seed = None,
) -> None:
    """Talk with a model. Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D ends."""
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` its line editing
    opening: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    with connected(model, server) as client, suppress(EOFError):
        print_note("Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D ends.")
        messages = opening
        while True:
            line = input("> " if sys.stdin.isatty() else "").strip()
            if not line:
                continue
            if line == "/reset":
                messages = opening
                continue
            asked = [*messages, {"role": "user", "content": line}]
            stream = client.stream(asked, max_tokens=max_tokens, temperature=temperature, seed=seed)
            deltas = _show_answer(stream)
            if deltas:
                print(flush=True)
                messages = [*asked, Generation.join(deltas).message]


def _show_answer(stream: Generator[Generation]) -> list[Generation]:
    """Prints the stream until it ends or the user presses Ctrl-C. Returns the deltas so far."""
    deltas = []
    previous_handler = signal.signal(signal.SIGINT, _stop_answer)
    try:
        with closing(stream), suppress(_Stopped):
            for delta in stream:
                show_delta(delta)
                deltas.append(delta)
    except (InvalidRequest, Overloaded) as error:
        print_note(f"Error: {error}")
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    return deltas


class _Stopped(Exception):
    """The user has pressed Ctrl-C during an answer."""


def _stop_answer(*_: object) -> None:
    raise _Stopped
