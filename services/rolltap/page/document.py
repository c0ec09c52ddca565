"""Joins the data, the styles and the scripts into one file."""

import base64
import hashlib
import json
from collections.abc import Sequence
from importlib.resources import files
from string import Template
from typing import Any

from rolltap._wire.output_arrays import READOUT_PREFIX
from rolltap._wire.strict_json import spell_non_finite
from rolltap.client import RequestRecord
from rolltap.page import edits, maps, tokens
from rolltap.page.source import WINDOW_FLAGS, Source
from rolltap.serving.process.startup import StartupError

MAX_POSITIONS = 4096

_SCRIPTS = ("common.js", "grid.js", "text.js", "maps.js", "summary.js")


def choose_window(record: RequestRecord, start: int | None, end: int | None, options: str = WINDOW_FLAGS) -> range:
    """As many positions as a page holds: from `start`, or else up to the end, where the output is."""
    length = len(record.prompt_token_ids) + len(record.token_ids)
    if end is None:
        end = length if start is None else start + MAX_POSITIONS
    end = min(end, length)
    if start is None:
        start = max(0, end - MAX_POSITIONS)
    if start >= end:
        raise StartupError(f"no position is in [{start}, {end}): the request has {length} tokens; check {options}")
    if end - start > MAX_POSITIONS:
        raise StartupError(f"{options} span {end - start} positions, and a page holds {MAX_POSITIONS}")
    return range(start, end)


def gather(
    source: Source, record: RequestRecord, token_bytes: Sequence[bytes] | None, audit: dict[str, Any] | None
) -> dict[str, Any]:
    """All that the page shows. `token_bytes` spells each token id, and so the candidates that the record lacks."""
    window, length = source.window, len(record.prompt_token_ids) + len(record.token_ids)
    if len(window) < length:
        source.note(
            f"Positions {window.start} to {window.stop - 1} are shown, of {length} tokens. A page holds "
            f"{MAX_POSITIONS}; choose others with {source.window_options}."
        )
    if all(hook.startswith(READOUT_PREFIX) for hook, _ in record.series):
        source.note("Nothing was captured, so there are no candidates, norms, experts or attention.")
    path = tokens.turns_up_to(source, record)
    return {
        "requestId": record.request_id,
        "model": record.model,
        "time": f"{record.request_time:%Y-%m-%d %H:%M:%S} UTC",
        "sessionId": record.session_id,
        "promptLength": len(record.prompt_token_ids),
        "outputLength": len(record.token_ids),
        "finishReason": record.finish_reason,
        "sampling": {name: json.dumps(value, ensure_ascii=False) for name, value in record.sampling.items()},
        "scored": record.scored,
        "labels": record.labels,
        "scores": record.scores,
        "edits": [edits.describe(edit) for edit in record.edits],
        "start": window.start,
        "end": window.stop,
        **tokens.text(source, path, token_bytes),
        "readouts": maps.readouts(source, path),
        "norms": maps.norms(source, record),
        "experts": maps.experts(source, path),
        "attention": maps.attention(source, record),
        "rowVersions": [list(span) for span in maps.row_versions(source)],
        "audit": audit,
        "notes": source.notes,
    }


def render(data: dict[str, Any]) -> str:
    """The data enters as JSON without a "<", and the scripts only ever set it as text."""
    style, script = _asset("theme.css") + _asset("page.css"), "\n".join(map(_asset, _SCRIPTS))
    return Template(_asset("page.html")).substitute(
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        data=json.dumps(spell_non_finite(data), separators=(",", ":"), allow_nan=False).replace("<", "\\u003c"),
    )


def _asset(name: str) -> str:
    return (files("rolltap.page") / "assets" / name).read_text(encoding="utf-8")


def _hash(text: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()
