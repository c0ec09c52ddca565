"""Reads the flags of `rolltap router` that belong to one of its models."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rolltap.router.config import OtherModel
from rolltap.serving.process.startup import StartupError

OPTIONS = ("model", "chat-template", "chat-template-kwargs", "reasoning-parser", "tool-parser")


def split_models(
    default_name: str | None, workers: Sequence[str], options: Sequence[str]
) -> tuple[tuple[str, ...], dict[str, OtherModel]]:
    """Reads --worker and --model-option. Returns the default model's workers, and the other models by name."""
    own: list[str] = []
    others: dict[str, dict[str, Any]] = defaultdict(lambda: {"workers": ()})
    for flag in workers:
        named = re.fullmatch(r"([^:=]+)=(.*)", flag)
        if named and named[1] != default_name:
            others[named[1]]["workers"] += (named[2],)
        else:
            own.append(named[2] if named else flag)
    for flag in options:
        parts = re.fullmatch(r"([^:=]+):([^=]+)=(.+)", flag)
        if not parts or parts[2] not in OPTIONS:
            raise StartupError(
                f"cannot read --model-option {flag!r}: give NAME:KEY=VALUE, with a KEY of {', '.join(OPTIONS)}"
            )
        name, key, value = parts.groups()
        if name == default_name:
            raise StartupError(f"{name!r} is the default model: give --{key} in place of --model-option")
        others[name][key.replace("-", "_")] = Path(value) if key == "chat-template" else value
    for name, settings in others.items():
        if not (settings["workers"] or "model" in settings):
            raise StartupError(f"the model {name!r} needs --worker {name}=URL, or --model-option {name}:model=FOLDER")
    return tuple(own), {name: OtherModel(**settings) for name, settings in others.items()}
