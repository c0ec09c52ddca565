"""Flags that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer

from rolltap.serving.process.startup import split_address


def typed_only(help: str, *names: str, **settings: Any) -> Any:
    """Returns a flag that has no environment variable.

    A variable that was set for another command, such as ROLLTAP_MODEL, would otherwise change this command's result
    without the user noticing.
    """
    return typer.Option(*names, help=help, allow_from_autoenv=False, **settings)


def _address(text: str | None) -> str | None:
    if text is not None and split_address(text) is None:
        raise typer.BadParameter(f"give HOST:PORT, not {text!r}")
    return text


Host = Annotated[str, typer.Option(help="The address to listen on.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="The gRPC port. 0 takes any free one.")]
DataDir = Annotated[Path, typer.Option(help="The folder for stored data.")]
ClickHouse = Annotated[
    str | None,
    typer.Option(metavar="URL", help="Store telemetry on a server: http[s]://[USER:PASSWORD@]HOST[:PORT][/DATABASE]."),
]
RetentionDays = Annotated[
    int | None, typer.Option(min=1, max=36_500, help="Delete telemetry after this many days. By default it is kept.")
]
MemoryBudgetMb = Annotated[
    int, typer.Option(min=16, help="MiB for all calls' requests and replies together. Past it, large calls wait.")
]
RecordAll = Annotated[
    bool, typer.Option("--record-all", help="Store a record of every rollout in telemetry, captured or not.")
]
Telemetry = Annotated[
    str | None, typer.Option(metavar="HOST:PORT", callback=_address, help="The telemetry service. Capture needs it.")
]
TelemetryAddress = Annotated[
    str, typer.Option(metavar="HOST:PORT", callback=_address, help="The telemetry service to read from.")
]
DEFAULT_TELEMETRY = "127.0.0.1:7401"
