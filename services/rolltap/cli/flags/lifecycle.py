"""The flags for graceful shutdown, the health port and the maximum age of connections."""

import math
import os
from typing import Annotated

import typer

from rolltap.cli.flags.groups import Group
from rolltap.serving.process.lifecycle import FLUSH_SECONDS, Lifecycle

DAY = 86_400


def not_nan(seconds: float) -> float:
    if math.isnan(seconds):
        raise typer.BadParameter("give a number of seconds, not nan")
    return seconds


_StopSeconds = Annotated[
    float,
    typer.Option(
        min=0,
        max=DAY,
        callback=not_nan,
        help=f"Seconds that running work may take after SIGTERM. Flushing takes up to {FLUSH_SECONDS} seconds more.",
    ),
]
_HealthPort = Annotated[
    int | None, typer.Option(min=1, max=65535, help="Also serve gRPC health on this port, without TLS, for probes.")
]
_Age = Annotated[
    float,
    typer.Option(
        min=0,
        max=DAY,
        callback=not_nan,
        help="Seconds after which a client is asked to reconnect, so that it finds new replicas. 0 means never.",
    ),
]


def _replica(
    stop_seconds: _StopSeconds = Lifecycle.stop_seconds,
    health_port: _HealthPort = None,
    max_connection_age: _Age = Lifecycle.max_connection_age,
) -> Lifecycle:
    return Lifecycle(stop_seconds, health_port, max_connection_age)


def _worker(stop_seconds: _StopSeconds = Lifecycle.stop_seconds, health_port: _HealthPort = None) -> Lifecycle:
    """A worker has no --max-connection-age: routers call it by its own address, so there is nothing to rebalance."""
    return Lifecycle(stop_seconds, health_port, max_connection_age=0)


ReplicaLifecycle = Annotated[Lifecycle, Group(_replica)]
WorkerLifecycle = Annotated[Lifecycle, Group(_worker)]


def pass_to_children(lifecycle: Lifecycle) -> list[str]:
    """Puts the settings that all child services share in the environment, and returns the router's own flags."""
    os.environ["ROLLTAP_STOP_SECONDS"] = str(lifecycle.stop_seconds)
    os.environ["ROLLTAP_MAX_CONNECTION_AGE"] = str(lifecycle.max_connection_age)
    os.environ.pop("ROLLTAP_HEALTH_PORT", None)
    return [f"--health-port={lifecycle.health_port}"] if lifecycle.health_port else []
