"""The flags that several commands share."""

from typing import Annotated

import typer

Server = Annotated[str, typer.Option(metavar="HOST:PORT", help="The server's gRPC address.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Model = Annotated[
    str | None, typer.Option(help="Start this model for the while. By default, Granite.")
]
OptionalServer = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", help="Ask this running server instead.")
]
Temperature = Annotated[
    float | None,
    typer.Option(min=0, help="0 takes the likeliest token.", show_default="the model's, or else 0"),
]
Seed = Annotated[int | None, typer.Option(help="Makes sampling repeatable.")]
