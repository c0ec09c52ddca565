"""`rolltap telemetry`."""

from typing import Annotated

import typer

from rolltap.cli.options import DataDir, Host, Port
from rolltap.cli.running import needs_extra, run_service
from rolltap.serving.startup import check_port
from rolltap.telemetry.config import TelemetryConfig


def telemetry(
    host: Host = TelemetryConfig.host,
    port: Port = TelemetryConfig.port,
    data_dir: DataDir = TelemetryConfig.data_dir,
    max_queued_mb: Annotated[
        int, typer.Option(min=1, help="The most writes, in MiB, that wait for their commit.")
    ] = TelemetryConfig.max_queued_mb,
    max_reads: Annotated[
        int, typer.Option(min=1, help="The most reads under way, those that wait for rows included.")
    ] = TelemetryConfig.max_reads,
) -> None:
    """Store activations in ClickHouse, and read them back."""
    config = TelemetryConfig(host=host, port=port, data_dir=data_dir, max_queued_mb=max_queued_mb, max_reads=max_reads)
    check_port(host, port)
    with needs_extra("telemetry"):
        from rolltap.telemetry.app import serve
    run_service("telemetry", serve(config))
