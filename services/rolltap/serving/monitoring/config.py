"""The settings for metrics, logs and traces. The command line imports this module on the bare install."""

from dataclasses import dataclass
from typing import Literal, TypeAlias
from urllib.parse import urlsplit

from rolltap.serving.process.startup import StartupError

LogFormat: TypeAlias = Literal["text", "json"]
LogLevel: TypeAlias = Literal["debug", "info", "warning", "error"]


@dataclass(frozen=True)
class MonitoringConfig:
    """Each field is a flag of every service."""

    metrics_port: int | None = None
    log_format: LogFormat = "text"
    log_level: LogLevel = "info"
    otlp_endpoint: str | None = None

    def __post_init__(self) -> None:
        if self.otlp_endpoint and not _is_plain_url(self.otlp_endpoint):
            raise StartupError(
                "--otlp-endpoint must be http[s]://HOST[:PORT][/PATH]; put credentials in OTEL_EXPORTER_OTLP_HEADERS"
            )


def _is_plain_url(text: str) -> bool:
    try:
        url = urlsplit(text)
        reachable = url.scheme in ("http", "https") and bool(url.hostname) and url.port != 0
    except ValueError:
        return False
    return reachable and not ("@" in url.netloc or url.query or url.fragment)
