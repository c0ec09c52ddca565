"""The router's settings. Each is a flag of `rolltap router`, which documents it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from rolltap._wire.credentials import clean_token
from rolltap.router.parsing import REASONING_FORMATS, TOOL_FORMATS
from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.serving.process.siblings import Siblings
from rolltap.serving.process.startup import StartupError
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SELECTED

HISTORIES = ("tree", "linear")
POLICIES = ("prefix", "least_loaded", "round_robin")  # fleet/policies.py implements each
# The names that --replay takes, each with the value that it sets in `Outputs`.
REPLAY: Mapping[str, Any] = {"sampling_mask": SAMPLING_MASK_MODE_SELECTED, "routed_experts": True, "indexer_topk": True}
MAX_OTHER_MODELS = 64
MODEL_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._/-]{0,127}")
MODEL_NAME_RULE = "up to 128 letters, digits and ._/- characters, starting with a letter or digit"


@dataclass(frozen=True)
class OtherModel:
    """The settings of a model beside the default. Each replaces the RouterConfig setting of the same name."""

    workers: tuple[str, ...] = ()
    model: str | None = None
    chat_template: Path | None = None
    chat_template_kwargs: str | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None


@dataclass(frozen=True)
class RouterConfig:
    workers: tuple[str, ...] = ()
    model: str | None = None
    model_name: str | None = None
    other_models: Mapping[str, OtherModel] = field(default_factory=dict)
    host: str = "127.0.0.1"
    port: int = 7400
    lifecycle: Lifecycle = field(default_factory=Lifecycle)
    http_port: int | None = None
    telemetry: str | None = None
    record_all: bool = False
    chat_template: Path | None = None
    chat_template_kwargs: str | None = None
    reasoning_parser: str | None = None
    tool_parser: str | None = None
    data_dir: Path = Path("rolltap-data")
    store: str | None = field(default=None, repr=False)  # hidden because the URL may hold a password
    history: str = "tree"
    replay: tuple[str, ...] = ()
    session_top_logprobs: int = 0
    miles_weight_spans: bool = False
    ignore_session_header: bool = False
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
    siblings: Siblings | None = None  # set with --processes

    def __post_init__(self) -> None:
        self.access.check_host(self.host)
        if self.engine_token is not None:
            object.__setattr__(self, "engine_token", clean_token(self.engine_token, "--engine-token"))
        if self.trust_remote_code and not (self.model or any(each.model for each in self.other_models.values())):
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
        self._check_models()

    def of_model(self, name: str | None = None) -> "RouterConfig":
        """The settings of one model, as those of a router that has only that model. None means the default model."""
        own = {} if name is None else {**vars(self.other_models.get(name, OtherModel())), "model_name": name}
        trusted = self.trust_remote_code and bool(own.get("model", self.model))
        return replace(self, **own, other_models={}, trust_remote_code=trusted)

    def _check_models(self) -> None:
        if len(self.other_models) > MAX_OTHER_MODELS:
            raise StartupError(f"a router serves at most {MAX_OTHER_MODELS} models beside its default")
        if self.model_name is not None and not MODEL_NAME.fullmatch(self.model_name):
            raise StartupError(f"cannot name a model {self.model_name!r}: give {MODEL_NAME_RULE}")
        for name in self.other_models:
            self.of_model(name)  # checks that model's own settings
