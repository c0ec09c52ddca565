"""`rolltap sql`."""

import ast
import csv
import json
import re
import sys
from datetime import datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rolltap._wire.strict_json import spell_non_finite
from rolltap.cli.flags.access import LoginFlags
from rolltap.cli.flags.common import DEFAULT_TELEMETRY, TelemetryAddress, typed_only
from rolltap.cli.terminal import aligned, printable
from rolltap.client import QueryResult, TelemetryClient
from rolltap.serving.process.startup import StartupError

# A spreadsheet runs a cell that starts with one of these as a formula.
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_NUMERIC_TYPE = re.compile(r"(LowCardinality\(|Nullable\(|SimpleAggregateFunction\(\w+, )*(U?Int|B?Float|Decimal)")


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"


def sql(
    query: Annotated[
        str | None, typer.Argument(help="One SELECT. By default it is read from --file or standard input.")
    ] = None,
    file: Annotated[Path | None, typed_only("Read the query from this file.")] = None,
    param: Annotated[
        list[str] | None, typer.Option(metavar="NAME=VALUE", help="The value of {NAME:Type}. Repeat it for each.")
    ] = None,
    format: Annotated[Format, typed_only("How to print the result.")] = Format.TABLE,
    telemetry: TelemetryAddress = DEFAULT_TELEMETRY,
    *,
    login: LoginFlags,
) -> None:
    """Run a read-only query on the stored requests and activations."""
    text = _read_query(query, file)
    parameters = dict(_parameter(each, text) for each in param or [])
    with TelemetryClient(telemetry, **login) as store:
        result = store.sql(text, parameters)
    {Format.TABLE: _print_table, Format.CSV: _print_csv, Format.JSONL: _print_json_lines}[format](result)


def _read_query(query: str | None, file: Path | None) -> str:
    if query is not None and file is not None:
        raise StartupError("give a query or --file, not both")
    if query not in (None, "-"):
        return str(query)
    if file is None and query is None and sys.stdin.isatty():
        raise StartupError("give a query as an argument, with --file or on standard input")
    try:
        data = file.read_bytes() if file else sys.stdin.buffer.read()
        return data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as failure:
        raise StartupError(f"cannot read {file} ({failure.strerror})") from None
    except UnicodeDecodeError:
        raise StartupError(f"{file or 'standard input'} is not UTF-8") from None


def _parameter(given: str, query: str) -> tuple[str, Any]:
    """Parses one --param. ClickHouse converts text to any type but an array of strings, so arrays are parsed here."""
    name, equals, text = given.partition("=")
    if not equals:
        raise StartupError(f"--param takes NAME=VALUE, not {given!r}")
    if not re.search(rf"\{{\s*{re.escape(name)}\s*:\s*Array\b", query):
        return name, text
    try:
        return name, ast.literal_eval(text)
    except (ValueError, SyntaxError):
        raise StartupError(f"--param {name} must be a list, such as [1, 2] or ['a', 'b']") from None


def _print_table(result: QueryResult) -> None:
    lines = [[printable(_text(value, "NULL")) for value in row] for row in (result.columns, *result.rows)]
    for line in aligned(lines, right=_numeric_columns(result)):
        print(line)


def _print_csv(result: QueryResult) -> None:
    shown = printable if sys.stdout.isatty() else str
    numeric, writer = _numeric_columns(result), csv.writer(sys.stdout)
    writer.writerow(shown(_spreadsheet_text(name)) for name in result.columns)
    for row in result:
        cells = (_text(value, "") for value in row)
        writer.writerow(shown(cell if n in numeric else _spreadsheet_text(cell)) for n, cell in enumerate(cells))


def _numeric_columns(result: QueryResult) -> set[int]:
    """Returns the indices of the numeric columns, by SQL type, since decimals and wide integers arrive as strings."""
    return {n for n, kind in enumerate(result.types) if _NUMERIC_TYPE.match(kind)}


def _spreadsheet_text(text: str) -> str:
    """A leading apostrophe makes a spreadsheet read the cell as text."""
    return f"'{text}" if text.startswith(_FORMULA_STARTS) else text


def _print_json_lines(result: QueryResult) -> None:
    if len(set(result.columns)) < len(result.columns):
        raise StartupError("JSON needs columns with different names: name them with AS")
    for row in result:
        print(json.dumps(dict(zip(result.columns, map(_plain, row), strict=True))))


def _plain(value: Any) -> Any:
    """Converts a value to one that strict JSON can hold."""
    if isinstance(value, list):
        return [_plain(each) for each in value]
    if isinstance(value, bytes):
        return f"0x{value.hex()}"
    if isinstance(value, datetime):
        return value.isoformat()
    return spell_non_finite(value)


def _text(value: Any, null: str) -> str:
    plain = _plain(value)
    return null if plain is None else plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False)
