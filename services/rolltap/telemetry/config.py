"""The service's settings. Light, so that the command line can import it without ClickHouse."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TelemetryConfig:
    host: str = "127.0.0.1"
    port: int = 7401
    # The store is its subfolder telemetry/.
    data_dir: Path = Path("rolltap-data")
    # MiB of writes that wait for their commit.
    max_queued_mb: int = 256
    # Reads under way, those that wait included.
    max_reads: int = 256
