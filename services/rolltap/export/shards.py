"""Cuts one series' rows into files of a bounded size."""

from collections.abc import Iterable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any, ClassVar, Protocol

from rolltap._wire.errors import invalid
from rolltap.client._windows import Layout, Rows
from rolltap.serving.process.fsync import sync

# Keeps the list of request ids far below the 100 MB that a safetensors header may have.
MAX_WINDOWS_PER_SHARD = 32_768


class Shard(Protocol):
    """One file. It holds a few MiB of rows in memory at most."""

    SUFFIX: ClassVar[str]

    def __init__(self, path: Path, layout: Layout, metadata: Mapping[str, str]) -> None: ...

    @staticmethod
    def row_bytes(layout: Layout) -> int:
        """What a row takes before compression, without its request id and its version's name."""

    def add(self, rows: Rows) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Closes the file. It is always called last, whether or not the file was finished."""


def write_shards(
    windows: Iterable[Rows], folder: Path, kind: type[Shard], layout: Layout, metadata: Mapping[str, str], limit: int
) -> list[dict[str, Any]]:
    """Returns each file's name and number of rows. A file has its name only once it is whole."""
    row_bytes, files = kind.row_bytes(layout), list[dict[str, Any]]()
    windows, unfinished = iter(windows), folder / "unfinished"
    rows = next(windows, None)
    while rows is not None:
        room, count = limit, 0
        with closing(kind(unfinished, layout, metadata)) as shard:
            for _ in range(MAX_WINDOWS_PER_SHARD):
                if rows is None or (fits := (room := room - len(rows.request_id.encode())) // row_bytes) < 1:
                    break
                part = rows.part(0, fits)
                shard.add(part)
                room, count = room - len(part.values) * row_bytes, count + len(part.values)
                rows = rows.part(fits) if fits < len(rows.values) else next(windows, None)
            if not count:
                raise invalid("--shard-mb", f"is too small for one row of {layout}, which takes {row_bytes} bytes")
            shard.finish()
        sync(unfinished)
        files.append({"name": unfinished.rename(folder / f"{len(files):06}{kind.SUFFIX}").name, "rows": count})
    sync(folder)
    return files
