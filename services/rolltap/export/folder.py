"""Writes an export's folder: all of it, or none."""

import json
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import quote

from rich.progress import Progress, TaskID

from rolltap._wire.errors import invalid
from rolltap._wire.hooks import Site
from rolltap._wire.stamps import read_stamp
from rolltap.client import TelemetryClient
from rolltap.client._ranges import cut
from rolltap.client._windows import Rows, ahead, read_layout, read_rows
from rolltap.export.plan import Entry, Plan, Selection, order
from rolltap.export.shards import Shard, write_shards
from rolltap.serving.process.fsync import sync
from rolltap.serving.process.private_files import GROUP_AND_OTHERS

# Readers of Parquet folders pass over names that begin with "_" or ".".
MANIFEST = "_manifest.json"
REQUESTS = "_requests.jsonl"
FORMAT = 2
STAGE = ".unfinished"


def export(
    store: TelemetryClient, selection: Selection, out: Path, kind: type[Shard], shard_bytes: int, progress: Progress
) -> dict[str, Any]:
    """Returns the manifest."""

    def write_series(site: Site, task: TaskID) -> dict[str, Any]:
        def read(item: tuple[Entry, range]) -> Rows:
            entry, window = item
            rows = read_rows(store, site, layout, entry.request_id, window, entry.token_ids, selection.wait)
            versions = {read_stamp(stamp).name for stamp in set(rows.stamps)}
            if selection.weight_version is not None and versions != {selection.weight_version}:
                problem = f"an earlier attempt's rows of request {entry.request_id!r} arrived during the export"
                raise invalid("--weight-version", f"{problem}, from other weights: export again")
            progress.advance(task, len(window))
            return rows

        first = next(plan.entries(site))
        layout = read_layout(store, first.request_id, site, first.positions[site][0].start, selection.wait)
        about = {"hook": site.hook, "layer": site.layer, "dtype": layout.dtype.name, "shape": list(layout.shape)}
        folder = Path(f"hook={quote(site.hook, safe='')}", "" if site.layer is None else f"layer={site.layer}")
        (stage / folder).mkdir(parents=True, exist_ok=True)
        items = ((each, part) for each in plan.entries(site) for part in cut(each.positions[site], layout.window_rows))
        with closing(ahead(read, items)) as windows:
            files = write_shards(windows, stage / folder, kind, layout, {"rolltap": json.dumps(about)}, shard_bytes)
        return {**about, "rows": plan.rows[site], "folder": folder.as_posix(), "files": files}

    with _private_files(), _staged(out) as stage, tempfile.TemporaryFile(dir=stage) as spool:
        checking = progress.add_task("Checking requests", total=None)
        plan = Plan(store, selection, spool, lambda: progress.advance(checking))
        progress.remove_task(checking)
        writing = progress.add_task("Writing rows", total=plan.rows.total())
        manifest = {
            "format": FORMAT,
            "requests": plan.requests,
            "requests_without_rows": plan.without_rows,
            "skip_shared": selection.skip_shared,
            "weight_version": selection.weight_version,
            "rows_of_other_versions": dict(plan.other_rows),
            "skipped": plan.skipped,
            "series": [write_series(site, writing) for site in sorted(plan.rows, key=order)],
        }
        with (stage / REQUESTS).open("w") as file:
            file.writelines(json.dumps(entry.about) + "\n" for entry in plan.entries())
        sync(stage / REQUESTS)
        (stage / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
        sync(stage / MANIFEST)
    return manifest


@contextmanager
def _private_files() -> Iterator[None]:
    """Only the owner may open the files and folders that the block makes, since they hold prompts and activations."""
    previous = os.umask(GROUP_AND_OTHERS)
    try:
        yield
    finally:
        os.umask(previous)


@contextmanager
def _staged(out: Path) -> Iterator[Path]:
    """Yields a hidden folder, and then moves its contents to `out`. It is inside `out`, which may be a mount point."""
    stage, existed = out / STAGE, out.exists()
    if stage.exists():
        raise invalid("--output", f"another export is writing to {out}, or was killed: if so, delete {stage}")
    if existed and (not out.is_dir() or any(out.iterdir())):
        raise invalid("--output", f"{out} exists and is not an empty folder: delete it, or choose another")
    stage.mkdir(parents=True)  # if two exports reach this point together, one fails here
    try:
        yield stage
        for path in sorted(stage.iterdir(), key=lambda path: path.name == MANIFEST):
            path.rename(out / path.name)
        sync(out)
    finally:
        shutil.rmtree(stage)
        if not existed:
            with suppress(OSError):
                out.rmdir()  # only if it is empty
