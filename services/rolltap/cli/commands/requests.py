"""`rolltap requests`."""

import json
from dataclasses import fields
from typing import Annotated, Any

import typer

from rolltap._wire.stamps import span_fields
from rolltap.cli.flags import filters
from rolltap.cli.flags.access import LoginFlags
from rolltap.cli.flags.common import DEFAULT_TELEMETRY, TelemetryAddress
from rolltap.cli.flags.labels import parse_labels
from rolltap.cli.terminal import aligned, printable
from rolltap.client import RequestSummary, TelemetryClient

_TABLE_ROWS = 50
_PAGE_TIMEOUT = 120
_HEADINGS = ("Request", "Time", "Session", "Turn", "Prompt", "Output", "Finish", "Weights", "Model", "Stored")
_RUN_HEADINGS = ("Group", "Scores", "Labels")


def requests(
    telemetry: TelemetryAddress = DEFAULT_TELEMETRY,
    model: filters.Model = None,
    session: filters.Session = None,
    label: filters.Labels = None,
    since: filters.Since = None,
    until: filters.Until = None,
    weight_version: filters.WeightVersion = None,
    hook: filters.Hook = None,
    limit: Annotated[
        int | None,
        typer.Option(min=1, help=f"The most requests to list. By default {_TABLE_ROWS}, or all with --json."),
    ] = None,
    as_json: Annotated[
        bool, typer.Option("--json", envvar="ROLLTAP_JSON", help="Print a JSON object on each line.")
    ] = False,
    *,
    login: LoginFlags,
) -> None:
    """List stored requests, newest first."""
    chosen: dict[str, Any] = {
        "model": model,
        "session_id": session,
        "labels": parse_labels(label),
        "since": since,
        "until": until,
        "weight_version": weight_version,
        "hook": hook,
    }
    with TelemetryClient(telemetry, **login) as store:
        if as_json:
            for summary in store.requests(**chosen, limit=limit, timeout=_PAGE_TIMEOUT):
                print(json.dumps(_plain(summary)))
            return
        limit = limit or _TABLE_ROWS
        found = list(store.requests(**chosen, limit=limit + 1, timeout=_PAGE_TIMEOUT))
    if not found:
        advice = "The router records a rollout if it is captured or labelled, or with --record-all."
        typer.echo(f"No requests{' match' if any(chosen.values()) else ''}. {advice}", err=True)
        return
    rows = [(*_HEADINGS, *_RUN_HEADINGS), *map(_cells, found[:limit])]
    if not any(each.labels or each.scores for each in found[:limit]):
        rows = [row[: len(_HEADINGS)] for row in rows]
    for line in aligned(rows):
        typer.echo(line)
    if len(found) > limit:
        typer.echo(f"These are the newest {limit}. Raise --limit for more.", err=True)


def _plain(summary: RequestSummary) -> dict[str, Any]:
    return {
        **{field.name: getattr(summary, field.name) for field in fields(summary)},
        "request_time": summary.request_time.isoformat(),
        "weight_versions": [span_fields(span) for span in summary.weight_versions],
        "series": [
            {"hook": hook, "layer": layer, "start": positions.start, "end": positions.stop}
            for (hook, layer), positions in summary.series.items()
        ],
    }


def _cells(summary: RequestSummary) -> tuple[str, ...]:
    cells = (
        summary.request_id,
        summary.request_time.astimezone().isoformat(timespec="seconds"),
        summary.session_id,
        summary.session_id and str(summary.turn),
        str(summary.prompt_length),
        str(summary.output_length),
        summary.finish_reason,
        ",".join(dict.fromkeys(span.version for span in summary.weight_versions)),
        summary.model,
        ",".join(dict.fromkeys(hook for hook, _ in summary.series)),
        summary.group_id,
        ",".join(f"{name}={value:g}" for name, value in sorted(summary.scores.items())),
        ",".join(f"{name}={value}" for name, value in sorted(summary.labels.items())),
    )
    return tuple(printable(cell or "-") for cell in cells)
