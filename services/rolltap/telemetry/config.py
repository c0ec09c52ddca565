"""The service's settings. This module imports no ClickHouse, so the command line can use it on the bare install."""

from dataclasses import dataclass, field
from pathlib import Path

from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.lifecycle import Lifecycle


@dataclass(frozen=True)
class ServerConfig:
    """How to reach a ClickHouse server. `user` and `password` win over those in the URL."""

    url: str = field(repr=False)
    user: str | None = field(default=None, repr=False)
    password: str | None = field(default=None, repr=False)
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    cluster: str | None = None
    server_name: str | None = None
    # HOST:PORT for each shard of `cluster`, in order. Activations are then written straight to their shards.
    shards: tuple[str, ...] = ()


@dataclass(frozen=True)
class QueryLimits:
    """The limits on users' SQL. `at_once` counts concurrent queries, and the others apply to each query."""

    at_once: int = 4
    seconds: float = 30
    memory_mb: int = 2048
    result_rows: int = 100_000
    result_mb: int = 16


@dataclass(frozen=True)
class TelemetryConfig:
    host: str = "127.0.0.1"
    port: int = 7401
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    # The embedded engine keeps its files in the subfolder telemetry/.
    data_dir: Path = Path("rolltap-data")
    # The most MiB of writes that may wait for their commit.
    max_queued_mb: int = 256
    # The most concurrent reads and SQL queries, including reads that wait for rows to arrive.
    max_reads: int = 256
    # The most MiB that all calls' writes, plans and unread replies may hold together.
    memory_budget_mb: int = 1024
    queries: QueryLimits = QueryLimits()
    # A ClickHouse server to use in place of the embedded engine and `data_dir`.
    clickhouse: ServerConfig | None = None
    # None keeps requests for ever.
    retention_days: int | None = None
    # Seconds between sweeps, which apply retention and remove deleted data from the disk.
    sweep_seconds: float = 3600
    monitoring: MonitoringConfig = field(default_factory=MonitoringConfig)
    access: Access = OPEN

    def __post_init__(self) -> None:
        self.access.check_host(self.host)
