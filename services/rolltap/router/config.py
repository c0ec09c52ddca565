"""The router's settings. Each is a flag of `rolltap router`, which documents it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rolltap._wire.credentials import clean_token
from rolltap.router.parsing import REASONING_FORMATS, TOOL_FORMATS
from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.serving.process.startup import StartupError
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SELECTED

HISTORIES = ("tree", "linear")
POLICIES = ("prefix", "least_loaded", "round_robin")  # fleet/policies.py implements each
# The names that --replay takes, each with the value that it sets in `Outputs`.
REPLAY: Mapping[str, Any] = {"sampling_mask": SAMPLING_MASK_MODE_SELECTED, "routed_experts": True, "indexer_topk": True}


@dataclass(frozen=True)
class RouterConfig:
    workers: tuple[str, ...] = ()
    model: str | None = None
    host: str = "127.0.0.1"
    port: int = 7400
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    http_port: int | None = None
    telemetry: str | None = None
    record_all: bool = False
    chat_template: Path | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    data_dir: Path = Path("rolltap-data")
    store: str | None = field(default=None, repr=False)  # hidden because the URL may hold a password
    history: str = "tree"
    replay: tuple[str, ...] = ()
    session_top_logprobs: int = 0
    session_ttl: float = 86_400
    unfetched_session_ttl: float | None = None
    session_cache_mb: int = 256
    max_session_turns: int = 4096
    max_session_tokens: int = 4_194_304
    policy: str = "prefix"
    max_attempts: int = 3
    reset_fleet: bool = False
    max_rollouts: int = 65_536
    max_queued_calls: int = 4096
    max_unread_mb: int = 512
    memory_budget_mb: int = 2048
    health_interval: float = 1.0
    health_timeout: float = 15.0
    update_idle_seconds: float = 60.0
    pause_alarm_seconds: float = 600.0
    monitoring: MonitoringConfig = field(default_factory=MonitoringConfig)
    access: Access = OPEN
    engine_token: str | None = field(default=None, repr=False)
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self.access.check_host(self.host)
        if self.engine_token is not None:
            object.__setattr__(self, "engine_token", clean_token(self.engine_token, "--engine-token"))
        if self.trust_remote_code and not self.model:
            raise StartupError("--trust-remote-code needs --model, or a worker would choose the code that runs here")
        if self.record_all and not self.telemetry:
            raise StartupError("--record-all has nowhere to record: set --telemetry HOST:PORT")
        for flag, names, known in (
            ("--reasoning-parser", [self.reasoning_parser or "none"], REASONING_FORMATS),
            ("--tool-parser", [self.tool_parser or "none"], TOOL_FORMATS),
            ("--policy", [self.policy], POLICIES),
            ("--history", [self.history], HISTORIES),
            ("--replay", self.replay, REPLAY),
        ):
            for name in names:
                if name not in known:
                    raise StartupError(f"unknown {flag} {name!r}: choose from {', '.join(known)}")
