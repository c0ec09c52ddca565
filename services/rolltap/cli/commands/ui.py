"""`rolltap ui`."""

import os
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from rolltap.cli.children import Child, ChildFailed
from rolltap.cli.flags.access import AccessFlags, TrustRemoteCode, share_access
from rolltap.cli.flags.common import DEFAULT_TELEMETRY, Host, TelemetryAddress, typed_only
from rolltap.cli.flags.lifecycle import ReplicaLifecycle
from rolltap.cli.flags.monitoring import Monitoring, child_flags
from rolltap.cli.running import prepare_service, run_service
from rolltap.cli.token_table import load_token_bytes
from rolltap.serving.auth.access import Access
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.startup import StartupError, check_port
from rolltap.web.config import ModelTokens, UiConfig


def ui(
    telemetry: TelemetryAddress = DEFAULT_TELEMETRY,
    data_dir: Annotated[
        Path | None, typed_only("In place of --telemetry: start a telemetry service of its own on this folder.")
    ] = None,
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
    if data_dir and telemetry not in (DEFAULT_TELEMETRY, os.environ.get("ROLLTAP_TELEMETRY")):
        raise StartupError("give --telemetry or --data-dir, not both")
    access.check_host(host)
    check_port(host, port)
    check_port(host, lifecycle.health_port or 0, "--health-port")
    prepare_service("ui", monitoring)
    tokens = ModelTokens(model, load_token_bytes(model, trust_remote_code)) if model else None
    from rolltap.web.app import serve

    with ExitStack() as stack:
        if data_dir:
            store = _start_telemetry(data_dir, access, monitoring)
            stack.callback(store.stop)
            try:
                telemetry = store.wait_until_ready()
            except ChildFailed:
                raise typer.Exit(1) from None
        run_service("ui", serve(UiConfig(telemetry, host, port, access, lifecycle, monitoring, tokens)))


def _start_telemetry(data_dir: Path, access: Access, monitoring: MonitoringConfig) -> Child:
    if not (data_dir / "telemetry").is_dir():
        raise StartupError(f"{data_dir} holds no telemetry: give the --data-dir of `rolltap up` or `rolltap telemetry`")
    share_access(access)
    # The UI listens on these ports. CLICKHOUSE would choose another store, and RETENTION_DAYS delete from this one.
    for name in ("METRICS_PORT", "HEALTH_PORT", "CLICKHOUSE", "RETENTION_DAYS"):
        os.environ.pop(f"ROLLTAP_{name}", None)
    logging = child_flags(replace(monitoring, metrics_port=None), 0)
    return Child("telemetry", ["--host", "127.0.0.1", "--port", 0, "--data-dir", data_dir, *logging])
