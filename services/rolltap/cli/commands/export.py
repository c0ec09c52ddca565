"""`rolltap export`."""

import sys
from collections.abc import Iterable
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rolltap._wire.channels import MIB
from rolltap.cli.extras import check_extra
from rolltap.cli.flags import common, filters
from rolltap.cli.flags.access import LoginFlags
from rolltap.cli.flags.common import typed_only
from rolltap.cli.flags.labels import parse_labels
from rolltap.cli.terminal import progress_bar
from rolltap.client import Capture, RolltapError, TelemetryClient
from rolltap.client._capture import capture_message
from rolltap.serving.process.startup import StartupError

if TYPE_CHECKING:
    from rolltap.export.shards import Shard


class Format(StrEnum):
    SAFETENSORS = "safetensors"
    PARQUET = "parquet"


def export(
    out: Annotated[Path, typed_only("A new or empty folder.", "--output", "-o", metavar="FOLDER")],
    request_ids: Annotated[
        list[str] | None,
        typer.Argument(metavar="REQUEST_ID", help="The requests to export. By default, all that match the filters."),
    ] = None,
    form: Annotated[Format, typed_only("The format of the files.", "--format")] = Format.SAFETENSORS,
    hook: Annotated[
        list[str] | None, typed_only("A hook to export. Repeat it for more. By default, all.", metavar="NAME")
    ] = None,
    layers: Annotated[str | None, typed_only("The layers to export. By default, all.", metavar="0,4-7")] = None,
    model: filters.Model = None,
    session: filters.Session = None,
    label: filters.Labels = None,
    since: filters.Since = None,
    until: filters.Until = None,
    weight_version: Annotated[str | None, typed_only("Only the rows that this weight version computed.")] = None,
    skip_shared: Annotated[
        bool, typer.Option("--skip-shared", help="Leave out rows that are stored under another request.")
    ] = False,
    skip_incomplete: Annotated[
        bool, typer.Option("--skip-incomplete", help="List requests with missing rows and leave them out.")
    ] = False,
    shard_mb: Annotated[int, typer.Option(min=1, max=16_384, help="The most MiB of rows in one file.")] = 512,
    wait: Annotated[float, typer.Option(min=0, max=3600, help="Seconds to wait for rows that have not arrived.")] = 0,
    telemetry: common.TelemetryAddress = common.DEFAULT_TELEMETRY,
    *,
    login: LoginFlags,
) -> None:
    """Write stored activations to safetensors or Parquet files."""
    check_extra("export")
    from rolltap.export import folder
    from rolltap.export.plan import Selection

    chosen: dict[str, Any] = {"model": model, "session_id": session, "since": since, "until": until}
    chosen["labels"] = parse_labels(label) or None
    if request_ids and any(value is not None for value in chosen.values()):
        raise StartupError("give request ids or filters, not both")
    hooks, numbers = hook or [], _layers(layers)
    with TelemetryClient(telemetry, **login) as store, progress_bar() as bar:
        listed = store.requests(**chosen, weight_version=weight_version, include_scored=True)
        found: Iterable[str] = (each.request_id for each in listed)
        ids = dict.fromkeys(request_ids) if request_ids else found
        selection = Selection(
            ids, hooks, numbers, bool(request_ids), skip_shared, skip_incomplete, wait, weight_version
        )
        try:
            manifest = folder.export(store, selection, out, _shard(form), shard_mb * MIB, bar)
        except OSError as failure:
            raise StartupError(f"cannot write to {out}: {failure.strerror or failure}") from None
    _report(manifest, out)


def _layers(text: str | None) -> list[int]:
    try:
        return list(capture_message(Capture([], text)).layers)
    except RolltapError as failure:
        raise typer.BadParameter(str(failure).removeprefix(f"{failure.field}: "), param_hint="--layers") from None


def _shard(form: Format) -> "type[Shard]":
    if form is Format.PARQUET:
        from rolltap.export.parquet_shard import ParquetShard

        return ParquetShard
    from rolltap.export.safetensors_shard import SafetensorsShard

    return SafetensorsShard


def _report(manifest: dict[str, Any], out: Path) -> None:
    for request_id, why in manifest["skipped"].items():
        print(f"Skipped {request_id!r}: {why}", file=sys.stderr)
    for version, count in manifest["rows_of_other_versions"].items():
        made_by = f"weight version {version!r}" if version else "an unknown weight version"
        print(f"Left out {count} rows of {made_by}.", file=sys.stderr)
    for each in manifest["series"]:
        shape = [each["rows"], *each["shape"]]
        print(f"{out / each['folder']}: {each['dtype']} {shape} in {len(each['files'])} file(s)")
    print(
        f"Requests: {manifest['requests']} exported, {len(manifest['skipped'])} incomplete, "
        f"{manifest['requests_without_rows']} without such rows."
    )
