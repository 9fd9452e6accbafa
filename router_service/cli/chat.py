"""`moeray chat`."""

import signal
import sys
from contextlib import closing, suppress
from typing import Annotated, Any

import typer

from moeray import Generation, InvalidRequest, Overloaded
from router_service.cli.connection import Elsewhere, Model, Seed, Temperature, connected
from router_service.cli.terminal import remark, show_delta


def chat(
    model: Model = None,
    server: Elsewhere = None,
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
        remark("Ctrl-C stops an answer, /reset starts afresh, and Ctrl-D ends.")
        messages = opening
        while True:
            if (line := input("> " if sys.stdin.isatty() else "").strip()) in ("", "/reset"):
                messages = opening if line else messages
                continue
            asked, deltas = [*messages, {"role": "user", "content": line}], []
            stream = client.stream(asked, max_tokens=max_tokens, temperature=temperature, seed=seed)
            usual = signal.signal(signal.SIGINT, _stop_answer)
            try:
                with closing(stream), suppress(_Stopped):
                    for delta in stream:
                        show_delta(delta)
                        deltas.append(delta)
            except (InvalidRequest, Overloaded) as error:
                remark(f"Error: {error}")
            finally:
                signal.signal(signal.SIGINT, usual)
            if deltas:
                print(flush=True)
                messages = [*asked, Generation.join(deltas).message]


class _Stopped(Exception):
    pass


def _stop_answer(*_: object) -> None:
    raise _Stopped
