"""`moeray generate`."""

import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from moeray import Client, Generation, InvalidRequest, MoerayError, Status
from moeray.client.options import Prompt
from router_service.cli.batch import read_lines, run_batch
from router_service.cli.connection import connected
from router_service.cli.flags import Model, OptionalServer, Seed, Temperature
from router_service.cli.terminal import show_delta, stderr_console
from router_service.cli.views import actor_table, count_expert_tokens, heat_map


def generate(
    prompt: Annotated[str | None, typer.Argument(help="A message for the model to answer.")] = None,
    file: Annotated[
        Path | None,
        typer.Option(
            "--input", help="Answer each line of this JSONL file, or of - for stdin, instead."
        ),
    ] = None,
    model: Model = None,
    server: OptionalServer = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to generate.")] = 512,
    temperature: Temperature = None,
    seed: Seed = None,
    chat: Annotated[
        bool, typer.Option("--chat/--raw", help="Use the chat template, or continue the text.")
    ] = True,
) -> None:
    """Stream the answer to a prompt, then show how its load fell on the experts."""
    options = {"max_tokens": max_tokens, "temperature": temperature, "seed": seed}
    if (prompt is None) == (file is None):
        raise typer.BadParameter("Give either a prompt or --input.")
    if file:
        lines = read_lines(file)
        with connected(model, server) as client:
            failures = run_batch(client, lines, chat, options)
        if failures:
            raise InvalidRequest(f"{failures:,} of {len(lines):,} lines failed.")
    elif prompt and prompt.strip():
        with connected(model, server) as client:
            _show_answer(client, [{"role": "user", "content": prompt}] if chat else prompt, options)
    else:
        raise InvalidRequest("The prompt is empty.")


def _show_answer(client: Client, prompt: Prompt, options: dict[str, Any]) -> None:
    deltas = []
    times = []
    for delta in client.stream(prompt, **options, routed_experts=True):
        show_delta(delta)
        deltas.append(delta)
        times.append(time.perf_counter())
    print(flush=True)
    answer = Generation.join(deltas)
    summary = f"{answer.prompt_tokens} tokens in, {len(times)} out"
    if len(times) > 1:
        summary += f", {(len(times) - 1) / (times[-1] - times[0]):.1f} tokens/s"
    summary += "."
    if answer.finish_reason == "length":
        summary += " Cut short by --max-tokens."
    stderr_console.print(f"\n{summary}", style="dim")
    with suppress(MoerayError):  # only those who may use the admin service see the load
        _show_load(answer, client.status())


def _show_load(answer: Generation, status: Status) -> None:
    if answer.routed_experts is not None:
        load = count_expert_tokens(answer.routed_experts, status.experts)
        stderr_console.print(heat_map(load, status.layer_numbers, stderr_console.width))
    stderr_console.print(actor_table(status))
