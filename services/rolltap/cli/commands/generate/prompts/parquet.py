"""Reads prompts from a column of a Parquet file, a few rows at a time."""

import datetime
from collections.abc import Iterator
from typing import Any, BinaryIO

import pyarrow as pa
import pyarrow.parquet as pq

from rolltap.cli.commands.generate.prompts.entry import MAX_CHARACTERS, Entry, Note, UnreadableError
from rolltap.cli.commands.generate.prompts.fields import entry_of, prompt_index

MAX_ROW_BYTES = MAX_CHARACTERS
_BATCH_ROWS = 32
_BUFFER_BYTES = 1 << 20  # without a buffer, pyarrow reads a whole row group into memory
_BINARY = (pa.types.is_binary, pa.types.is_large_binary, pa.types.is_fixed_size_binary, pa.types.is_binary_view)


def parquet_entries(file: BinaryIO, column: str | None, note: Note) -> Iterator[Entry]:
    """An entry's `line` is its row, from 1."""
    row = None
    try:
        parquet = pq.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        schema = parquet.schema_arrow
        name = schema.names[prompt_index(schema.names, column, None, note)]
        columns = [field.name for field in schema if field.name == name or not _holds_bytes(field.type)]
        for left_out in (each for each in schema.names if each not in columns):
            note(f"the column {left_out!r} holds bytes, such as images, and is left out of the prompts and the results")
        row = 1
        for values in _rows(parquet, columns):
            # A struct has every key that any row uses. The nulls that fill the gaps would reach the chat template.
            given = {key: _plain(value, drop_nulls=key in (name, "tools")) for key, value in values.items()}
            yield entry_of(row, name, given, note, cells=True)
            row += 1
    except UnreadableError as failure:
        raise UnreadableError(failure.line or row, failure.problem, unit="row") from None
    except (pa.ArrowException, OSError, ValueError, KeyError, OverflowError) as failure:
        raise UnreadableError(row, f"it cannot be read as Parquet ({failure})", unit="row") from None


def _rows(parquet: Any, columns: list[str]) -> Iterator[dict[str, Any]]:
    too_large = f"a row may hold {MAX_ROW_BYTES:,} bytes"
    for index in range(parquet.num_row_groups):
        group = parquet.metadata.row_group(index)
        # A tiny file can stand for huge rows, so the stated sizes are checked before anything is decompressed.
        for chunk in map(group.column, range(group.num_columns)):
            size = max(chunk.total_uncompressed_size, chunk.num_values)
            if size > max(group.num_rows, 1) * MAX_ROW_BYTES and chunk.path_in_schema.partition(".")[0] in columns:
                raise UnreadableError(None, f"{too_large}, and the row group that starts here has larger ones")
        for batch in parquet.iter_batches(_BATCH_ROWS, [index], columns, use_threads=False):
            parts = [batch] if batch.nbytes <= MAX_ROW_BYTES else (batch.slice(at, 1) for at in range(len(batch)))
            for part in parts:
                if part.nbytes > MAX_ROW_BYTES:
                    raise UnreadableError(None, f"{too_large}, and this has {part.nbytes:,}")
                yield from part.to_pylist(maps_as_pydicts="strict")


def _holds_bytes(kind: Any) -> bool:
    inner = (kind.field(index).type for index in range(kind.num_fields))
    return any(is_kind(kind) for is_kind in _BINARY) or any(map(_holds_bytes, inner))


def _plain(value: Any, *, drop_nulls: bool) -> Any:
    """Converts a value to JSON's types. Dates, decimals and the like become text."""
    match value:
        case str() | int() | float() | None:
            return value
        case list():
            return [_plain(each, drop_nulls=drop_nulls) for each in value]
        case dict():
            kept = ((key, each) for key, each in value.items() if each is not None or not drop_nulls)
            return {str(key): _plain(each, drop_nulls=drop_nulls) for key, each in kept}
        case bytes():  # old writers do not mark text as text
            return value.decode()
        case datetime.date() | datetime.time():
            return value.isoformat()
    return str(value)
