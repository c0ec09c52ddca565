"""Flags that filter stored requests. Each becomes an argument of `TelemetryClient.requests`."""

import re
from datetime import UTC, datetime, timedelta
from typing import Annotated, Any

import typer

from rolltap.cli.flags.common import typed_only

_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}
_AMOUNT = r"(\d+(?:\.\d+)?)([smhdw])"


def parse_time(text: str) -> datetime:
    """Parses an ISO 8601 date or time, which is local unless it names a zone, or an age such as 1h30m."""
    text = text.strip()
    try:
        if re.fullmatch(f"(?:{_AMOUNT})+", text):
            age = sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_AMOUNT, text))
            return datetime.now(UTC) - timedelta(seconds=age)
        return datetime.fromisoformat(text).astimezone(UTC)
    except (ValueError, OverflowError):
        forms = "a date such as 2026-03-01 or 2026-03-01T14:30Z, or an age such as 90s, 15m, 2h, 7d or 1w"
        raise typer.BadParameter(f"give {forms}, not {text!r}") from None


def _time(help: str) -> Any:
    return typed_only(help, metavar="TIME", parser=parse_time)


Model = Annotated[str | None, typed_only("Only requests to the model of this name.")]
Session = Annotated[str | None, typed_only("Only this session's turns.", metavar="ID")]
Since = Annotated[datetime | None, _time("Only requests from this time on: an ISO date or time, or an age such as 2h.")]
Until = Annotated[datetime | None, _time("Only requests before this time.")]
WeightVersion = Annotated[str | None, typed_only("Only requests with tokens from these weights.")]
Hook = Annotated[str | None, typed_only("Only requests that captured this hook.")]
Labels = Annotated[
    list[str] | None, typed_only("Only requests with this label. Repeat it for more.", "--label", metavar="NAME=VALUE")
]
