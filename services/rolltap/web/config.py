"""The UI's settings. The command line imports this module on the bare install."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.lifecycle import Lifecycle


@dataclass(frozen=True)
class ModelTokens:
    """A model's name, and the bytes of each of its tokens, by id."""

    model: str
    token_bytes: Sequence[bytes] = field(repr=False)


@dataclass(frozen=True)
class UiConfig:
    telemetry: str
    host: str = "127.0.0.1"
    port: int = 7470
    access: Access = OPEN
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    monitoring: MonitoringConfig = field(default_factory=MonitoringConfig)
    tokens: ModelTokens | None = None
