"""The router's settings. Each is a flag of `rolltap router`, which documents it."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class RouterConfig:
    workers: tuple[str, ...]
    model: str | None = None
    host: str = "127.0.0.1"
    port: int = 7400
    telemetry: str | None = None
    chat_template: Path | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    max_rollouts: int = 65_536
    max_queued_calls: int = 4096
    max_unread_mb: int = 512
    health_interval: float = 1.0
    health_timeout: float = 15.0
