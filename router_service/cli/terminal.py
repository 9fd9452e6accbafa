"""Writes to the terminal. Results go to standard output, and everything else to standard error."""

import re
import sys

from rich.console import Console, RenderableType
from rich.text import Text

from moeray import Generation

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_UNLIMITED_WIDTH = 10_000

stdout_console = Console(markup=False, highlight=False, emoji=False)
stderr_console = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(text: str) -> str:
    """Show control characters as escapes, so that text from elsewhere cannot drive the terminal."""
    return _CONTROLS.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def show_result(result: RenderableType) -> None:
    """Prints to standard output. In a pipe or a file, nothing is folded to fit a width."""
    if stdout_console.is_terminal:
        stdout_console.print(result)
    else:
        Console(markup=False, highlight=False, emoji=False, width=_UNLIMITED_WIDTH).print(result)


def print_note(text: str) -> None:
    stderr_console.print(printable(text), style="dim", soft_wrap=True)


def announce(stage: str) -> None:
    """Says which stage of a long task has begun."""
    print_note(stage if stage.endswith(".") else f"{stage} ...")


def show_delta(delta: Generation) -> None:
    """Prints reasoning to standard error, so that only the answer goes down a pipe."""
    if delta.reasoning:
        stderr_console.print(Text(printable(delta.reasoning), "dim"), end="", soft_wrap=True)
    print(printable(delta.text) if sys.stdout.isatty() else delta.text, end="", flush=True)
