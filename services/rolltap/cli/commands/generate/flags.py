"""Parses the flags of `rolltap generate` into the client's options."""

import json
import re
from typing import Any

import typer

from rolltap._wire.logit_bias import bias_by_token
from rolltap.client import Capture


def _panel(title: str) -> Any:
    return lambda help, **settings: typer.Option(help=help, rich_help_panel=title, **settings)


reading, sampling, replay, capturing = map(_panel, ("Reading a file", "Sampling", "Replay outputs", "Capture"))


def json_object(flag: str, text: str | None) -> dict[str, Any] | None:
    try:
        value = None if text is None else json.loads(text)
    except ValueError:
        value = text
    if value is not None and not isinstance(value, dict):
        raise typer.BadParameter(f"give a JSON object, not {text!r}", param_hint=flag)
    return value


def token_ids(flag: str, text: str | None) -> list[int] | None:
    try:
        return None if text is None else [int(item) for item in text.split(",")]
    except ValueError:
        raise typer.BadParameter(f"give ids such as 2,7, not {text!r}", param_hint=flag) from None


def biases(pairs: list[str] | None) -> dict[int, float] | None:
    try:
        return (
            bias_by_token((token, float(amount)) for token, amount in (pair.split("=") for pair in pairs or ())) or None
        )
    except ValueError:
        raise typer.BadParameter(
            "give ID=AMOUNT once for each token, such as 13=-inf", param_hint="--logit-bias"
        ) from None


def text_encoding(name: str | None) -> str | None:
    try:
        "a".encode(name or "utf-8")
    except (LookupError, UnicodeError):
        raise typer.BadParameter(f"{name!r} is not an encoding, such as utf-8, cp1251 or shift_jis") from None
    return name


def capture_of(
    hooks: list[str] | None,
    layers: str | None,
    tokens: str | None,
    fraction: float | None,
    dtype: str | None,
    allow_recompute: bool,
) -> Capture | None:
    if not hooks:
        if allow_recompute or any(value is not None for value in (layers, tokens, fraction, dtype)):
            raise typer.BadParameter("the other capture flags need it, as in resid_post", param_hint="--capture")
        return None
    positions: Any = tokens
    if window := re.fullmatch(r"(\d{1,18}):(\d{1,18})", tokens or ""):
        positions = range(int(window[1]), int(window[2]))
    elif tokens not in (None, "prompt", "output"):
        raise typer.BadParameter(f"give prompt, output or START:END, not {tokens!r}", param_hint="--capture-tokens")
    names = [name.strip() for given in hooks for name in given.split(",")]
    return Capture(names, layers, tokens=positions, fraction=fraction, dtype=dtype, allow_recompute=allow_recompute)
