"""Shades the output tokens of several rollouts, on one scale, by logprob or by a readout."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.tensors import Array
from rolltap.client import NotFoundError, RequestRecord, TelemetryClient
from rolltap.web.measures import readout_order, split_output
from rolltap.web.store import Row

LOGPROB = "logprob"
MAX_SHADED_TOKENS = 65_536

_DARKEST_LOGPROB = -6.0
_LEVELS = 8  # app.css has a class for each, in two colours


@dataclass(frozen=True)
class Values:
    texts: list[str]
    numbers: Array


@dataclass(frozen=True)
class Scale:
    low: float
    high: float
    inverted: bool = False

    @property
    def diverging(self) -> bool:
        return self.low < 0 < self.high

    def classes(self, numbers: Array) -> list[str]:
        if self.diverging:
            shares = np.abs(numbers) / self.high
        else:
            shares = (self.high - numbers if self.inverted else numbers - self.low) / (self.high - self.low or 1)
        levels = np.rint(_LEVELS * np.nan_to_num(shares).clip(0, 1)).astype(int)
        colours = np.where(self.diverging & (numbers < 0), "cold", "warm")
        return [
            f"{colour}{level}" if finite else "broken"
            for colour, level, finite in zip(colours.tolist(), levels.tolist(), np.isfinite(numbers), strict=True)
        ]


@dataclass(frozen=True)
class Shaded:
    tokens: list[tuple[str, str, float]]
    """Each token's text, class and value."""
    rest: str
    """The text past this rollout's share of MAX_SHADED_TOKENS."""


def choices(rows: Iterable[Row], chosen: str) -> list[str]:
    readouts = {key for row in rows for key in row["readout_means"]}
    keys = [LOGPROB, *(f"readout:{key}" for key in sorted(readouts, key=readout_order))]
    return list(dict.fromkeys([*keys, chosen] if chosen else keys))


def read_values(client: TelemetryClient, record: RequestRecord, by: str) -> Values | None:
    """None if the record lacks its tokens' text or these values. `by` is "logprob" or "readout:KEY"."""
    if not record.token_texts or not len(record.token_ids):
        return None
    numbers = record.logprobs if by == LOGPROB else _readout(client, record, by.removeprefix("readout:"))
    if numbers is None:
        return None
    return Values(record.token_texts[len(record.prompt_token_ids) :], numbers.astype(np.float64))


def shade(outputs: Sequence[Values | None], by: str) -> tuple[list[Shaded | None], Scale | None]:
    known = [each for each in outputs if each]
    if not known:
        return [None] * len(outputs), None
    scale = Scale(_DARKEST_LOGPROB, 0, inverted=True) if by == LOGPROB else _spanning(known)
    fits = sum(len(each.texts) for each in known) <= MAX_SHADED_TOKENS
    share = MAX_SHADED_TOKENS if fits else MAX_SHADED_TOKENS // len(known)

    def shaded(values: Values) -> Shaded:
        numbers = values.numbers[:share]
        tokens = zip(values.texts[:share], scale.classes(numbers), numbers.tolist(), strict=True)
        return Shaded(list(tokens), "".join(values.texts[share:]))

    return [shaded(each) if each else None for each in outputs], scale


def _readout(client: TelemetryClient, record: RequestRecord, key: str) -> Array | None:
    name, output = split_output(key)
    if (READOUT_PREFIX + name, None) not in record.series:
        return None
    try:
        rows = client.read(record.request_id, READOUT_PREFIX + name)
    except NotFoundError:
        return None
    rows = rows.reshape(len(rows), -1)
    return rows[:, output or 0] if len(rows) == len(record.token_ids) and (output or 0) < rows.shape[1] else None


def _spanning(outputs: list[Values]) -> Scale:
    numbers = np.concatenate([each.numbers for each in outputs])
    finite = numbers[np.isfinite(numbers)]
    low, high = (float(finite.min()), float(finite.max())) if len(finite) else (0.0, 0.0)
    return Scale(-max(-low, high), max(-low, high)) if low < 0 < high else Scale(low, high)
