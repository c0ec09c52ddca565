"""Checks that the optional packages that a command needs are installed."""

import sys
from importlib.util import find_spec

from rolltap.serving.process.startup import StartupError

_SERVING = ("grpc_health", "grpc_reflection", "prometheus_client", "uvloop", "zlib_ng")
_MODULES = {
    "router": (
        *_SERVING,
        "aiohttp",
        "orjson",
        "pybase64",
        "pydantic",
        "transformers",
        "jinja2",
        "llguidance",
        "redis",
        "safetensors",
    ),
    "worker": (*_SERVING, "transformers", "torch", "safetensors", "llguidance"),
    "tap": ("transformers", "torch", "zlib_ng"),
    "parquet": ("pyarrow",),
    "export": ("pyarrow", "safetensors"),
    "telemetry": (*_SERVING, "chdb", "clickhouse_connect", "filelock"),
    "ui": (*_SERVING, "aiohttp", "jinja2"),
}
_MODULES["all"] = tuple(dict.fromkeys(module for modules in _MODULES.values() for module in modules))
# The engines pin other versions of the same packages, so no environment has both, and "all" has neither.
_MODULES |= {engine: (*_MODULES["worker"], engine) for engine in ("vllm", "sglang")}


def check_extra(extra: str) -> None:
    missing = [module for module in _MODULES[extra] if find_spec(module) is None]
    if missing:
        raise StartupError(
            f"this command needs the {extra!r} extra (missing: {', '.join(missing)}): "
            f"run pip install '.[{extra}]' in a rolltap checkout"
        )


def hide_torch() -> None:
    """Makes `import torch` fail. Otherwise transformers imports it, which costs seconds and hundreds of MB."""
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
