"""The worker's settings. This module imports no torch, so that the command line starts fast."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from rolltap.serving.auth.access import OPEN, Access
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.lifecycle import Lifecycle
from rolltap.serving.process.startup import StartupError

DTYPES = ("auto", "float32", "bfloat16", "float16")


@dataclass(frozen=True)
class WorkerConfig:
    """Each field is a flag of `rolltap worker`."""

    model: str
    served_name: str | None = None
    host: str = "127.0.0.1"
    port: int = 7410
    lifecycle: Lifecycle = field(default_factory=lambda: Lifecycle(max_connection_age=0))
    backend: str = "torch"
    backend_options: Mapping[str, Any] = field(default_factory=dict)
    no_hooks: bool = False
    device: str = "auto"
    dtype: str = "auto"
    telemetry: str | None = None
    threads: int | None = None
    weight_version: str = "0"
    kv_cache_mb: float | None = None
    max_running: int = 256
    max_adapters: int | None = None
    max_adapter_rank: int | None = None
    max_waiting: int = 65_536
    max_step_tokens: int = 2048
    max_step_seconds: int = 300
    max_unsent_mb: int = 256
    memory_budget_mb: int = 2048
    capture_buffer_mb: int = 512
    when_full: Literal["block", "drop"] = "block"
    monitoring: MonitoringConfig = field(default_factory=MonitoringConfig)
    access: Access = OPEN
    trust_remote_code: bool = False

    def __post_init__(self) -> None:
        self.access.check_host(self.host)
        if self.backend_options and self.backend == "torch":
            raise StartupError("--backend-option sets an argument of vLLM or SGLang: add --backend vllm or sglang")
        if "revision" in self.backend_options:
            raise StartupError(
                "--backend-option revision is refused, since the router would read another revision's tokenizer: "
                "download the revision, and give its folder as --model"
            )
        if self.no_hooks and self.backend == "torch":
            raise StartupError(
                "--no-hooks is for --backend vllm and sglang: unused hooks cost the torch backend nothing"
            )
        if self.no_hooks and self.telemetry:
            raise StartupError("a worker with --no-hooks cannot capture: remove it, or --telemetry")

    @property
    def adapter_limit(self) -> int:
        """An engine reserves memory for adapters at its start, and runs slower, so there the default is none."""
        return (64 if self.backend == "torch" else 0) if self.max_adapters is None else self.max_adapters

    @property
    def adapter_rank_limit(self) -> int:
        return self.max_adapter_rank or (512 if self.backend == "torch" else 64)

    @property
    def name(self) -> str:
        """The model's identity, in descriptions and in captured rows."""
        return self.served_name or self.model
