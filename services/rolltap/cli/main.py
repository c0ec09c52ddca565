"""The entry point, which registers the commands and prints an expected failure as one line."""

import os
import sys
from importlib.metadata import version
from typing import Annotated

import typer

from rolltap._wire.errors import RolltapError
from rolltap.cli.commands.audit import audit
from rolltap.cli.commands.check_template import check_template
from rolltap.cli.commands.export import export
from rolltap.cli.commands.generate.command import generate
from rolltap.cli.commands.requests import requests
from rolltap.cli.commands.router import router
from rolltap.cli.commands.show import show
from rolltap.cli.commands.sql import sql
from rolltap.cli.commands.telemetry import telemetry
from rolltap.cli.commands.ui import ui
from rolltap.cli.commands.up import up
from rolltap.cli.commands.worker import worker
from rolltap.cli.commands.workers import workers
from rolltap.cli.flags.groups import with_groups
from rolltap.serving.process.startup import StartupError

# Help is plain text, because Rich markup would read the brackets in http[s]://HOST[/DATABASE] as tags.
app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)

_SERVICES = (up, router, worker, telemetry, ui)
for command in (*_SERVICES, workers, check_template, generate, requests, show, audit, sql, export):
    # Gives each flag an environment variable, the same in every command: --data-dir is ROLLTAP_DATA_DIR.
    app.command(context_settings={"auto_envvar_prefix": "ROLLTAP"})(with_groups(command))


def _print_version(asked: bool) -> None:
    if asked:
        print(f"rolltap {version('rolltap')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Exact RL rollouts through a gRPC router, with their activations in ClickHouse."""


def main() -> None:
    # Libraries stay quiet unless asked, so that a failure to start is one line.
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    try:
        app(prog_name="rolltap")
    except (StartupError, RolltapError) as failure:
        sys.exit(f"rolltap: {failure}")
