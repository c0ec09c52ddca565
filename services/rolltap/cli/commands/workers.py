"""`rolltap workers`."""

from typing import Annotated

import typer
from rich.console import Console
from rich.table import Column, Table
from rich.text import Text

from rolltap._wire.errors import ACCESS_ERRORS
from rolltap.cli.flags.access import LoginFlags
from rolltap.cli.terminal import printable
from rolltap.client import Client, InvalidRequestError, RolltapError
from rolltap.serving.process.startup import StartupError

_COLUMNS = ("Engine", "State", "Load", "Weights", "Detail")
_STYLES = {"serving": "green", "stale": "red", "down": "red"}


def workers(
    router: Annotated[str, typer.Option(metavar="HOST:PORT", help="The router to ask.")] = "127.0.0.1:7400",
    *,
    login: LoginFlags,
) -> None:
    """Show each worker's health, load and weight version."""
    try:
        with Client(router, **login, retry_seconds=0) as client:
            fleets = [(model, client.workers(model=model.name, timeout=30)) for model in client.models(timeout=30)]
    except (*ACCESS_ERRORS, InvalidRequestError):
        raise
    except RolltapError as failure:
        raise StartupError(f"cannot ask the router ({failure}): start it, or set --router") from None
    several = len(fleets) > 1
    table = Table(*(["Model"] if several else []), Column("Worker", overflow="fold"), *_COLUMNS, box=None)
    for model, statuses in fleets:
        name = [Text(printable(model.name))] if several else []
        for each in statuses:
            state = Text(each.state, _STYLES.get(each.state, "yellow"))
            load = f"{each.load}/{each.capacity}"
            url, version, detail = (Text(printable(text)) for text in (each.url, each.weight_version, each.detail))
            table.add_row(*name, url, each.engine, state, load, version, detail)
    Console().print(table)
    for model, _ in fleets:
        if model.detail:
            Console().print(Text(printable(f"{model.name}: {model.detail}"), "red"))
