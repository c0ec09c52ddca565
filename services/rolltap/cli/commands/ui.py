"""`rolltap ui`."""

from typing import Annotated

import typer

from rolltap.cli.flags.access import AccessFlags, TrustRemoteCode
from rolltap.cli.flags.common import DEFAULT_TELEMETRY, Host, TelemetryAddress
from rolltap.cli.flags.lifecycle import ReplicaLifecycle
from rolltap.cli.flags.monitoring import Monitoring
from rolltap.cli.running import prepare_service, run_service
from rolltap.cli.token_table import load_token_bytes
from rolltap.serving.process.startup import check_port
from rolltap.web.config import ModelTokens, UiConfig


def ui(
    telemetry: TelemetryAddress = DEFAULT_TELEMETRY,
    host: Host = UiConfig.host,
    port: Annotated[int, typer.Option(min=0, max=65535, help="The HTTP port. 0 takes any free one.")] = UiConfig.port,
    model: Annotated[
        str | None, typer.Option(help="A tokenizer's name or folder, to spell candidates, and records with no text.")
    ] = None,
    *,
    monitoring: Monitoring,
    lifecycle: ReplicaLifecycle,
    access: AccessFlags,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Serve read-only web pages about runs, groups, sessions and requests."""
    access.check_host(host)
    check_port(host, port)
    check_port(host, lifecycle.health_port or 0, "--health-port")
    prepare_service("ui", monitoring)
    tokens = ModelTokens(model, load_token_bytes(model, trust_remote_code)) if model else None
    from rolltap.web.app import serve

    run_service("ui", serve(UiConfig(telemetry, host, port, access, lifecycle, monitoring, tokens)))
