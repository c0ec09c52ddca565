"""The flags for metrics, logs and traces, which every service has."""

from typing import Annotated

import typer

from rolltap.cli.flags.groups import Group
from rolltap.serving.monitoring.config import LogFormat, LogLevel, MonitoringConfig


def _read(
    metrics_port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="Serve Prometheus metrics on this port, over plain HTTP.")
    ] = None,
    log_format: Annotated[
        LogFormat, typer.Option(help="The format of the log. json writes one object on each line.")
    ] = MonitoringConfig.log_format,
    log_level: Annotated[
        LogLevel, typer.Option(help="The least severe level to log. debug adds a line for each rollout.")
    ] = MonitoringConfig.log_level,
    otlp_endpoint: Annotated[
        str | None, typer.Option(metavar="URL", help="Send traces to this OTLP/HTTP receiver. Needs the traces extra.")
    ] = None,
) -> MonitoringConfig:
    return MonitoringConfig(metrics_port, log_format, log_level, otlp_endpoint)


Monitoring = Annotated[MonitoringConfig, Group(_read)]


def child_flags(config: MonitoringConfig, place: int) -> list[object]:
    """Returns a child service's monitoring flags. Its metrics port is --metrics-port plus `place`; 0 stays 0."""
    flags: list[object] = ["--log-format", config.log_format, "--log-level", config.log_level]
    if config.metrics_port is not None:
        flags += "--metrics-port", config.metrics_port and config.metrics_port + place
    if config.otlp_endpoint:
        flags += "--otlp-endpoint", config.otlp_endpoint
    return flags
