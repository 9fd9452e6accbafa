"""`moeray serve`."""

import inspect
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Optional

import typer

from router_service.cli.terminal import announce, printable
from router_service.cli.views import describe_context, describe_precision, describe_resilience
from router_service.launch.server import RunningServer, running_server
from router_service.settings import Settings, load_settings


def serve(config: Path | None, **flags: Any) -> None:
    """Serve a model over gRPC and HTTP until interrupted.

    A setting comes from its flag, else from --config, else from a variable such as MOERAY_HOST.
    """
    settings = load_settings({name: v for name, v in flags.items() if v is not None}, config)
    with suppress(KeyboardInterrupt), running_server(settings, announce) as running:
        print(_banner(running), flush=True)
        running.wait()


def _banner(running: RunningServer) -> str:
    ports = running.ports
    with running.client() as client:
        status = client.status()
    places = {
        "gRPC": ports.grpc_address,
        "HTTP": ports.http_url,
        "API key": "required" if running.settings.api_key else "none",
        "logs": running.logs,
        "metrics": f"{ports.http_url}/metrics",
    }
    return (
        f"Ready: {printable(status.model)} in {describe_precision(status)}, "
        f"{status.kernels} kernels, expert actors: {len(status.actors)}, "
        f"{describe_context(status)}\n"
        f"{describe_resilience(status)}"
    ) + "".join(f"\n  {name:8} {place}" for name, place in places.items() if place)


def _parameters() -> list[inspect.Parameter]:
    """Returns a parameter for each setting. None stands for a flag that was not given."""
    annotations: dict[str, Any] = {}
    for name, field in Settings.model_fields.items():
        shown = False if field.default is None else str(field.default).lower()
        annotation = str if name.endswith("_key") else field.annotation
        declare = typer.Argument if name == "model" else typer.Option
        declaration = declare(help=field.description, show_default=shown)
        annotations[name] = Annotated[Optional[annotation], declaration]  # noqa: UP045
    annotations["config"] = Annotated[Path | None, typer.Option(help="A YAML file of settings.")]
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
        for name, annotation in annotations.items()
    ]


# Typer reads the flags from the signature, so this makes one of each setting.
serve.__signature__ = inspect.Signature(_parameters())  # type: ignore[attr-defined]
serve.__annotations__ = {}
