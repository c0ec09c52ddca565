"""Prompts in a column of a CSV or TSV file."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any, TextIO

from rolltap.cli.prompts.decoding import lines
from rolltap.cli.prompts.entry import (
    LIKELY_NAMES,
    MAX_CHARACTERS,
    PROMPT_NAMES,
    STRUCTURED_NAMES,
    Entry,
    Note,
    UnreadableError,
    excerpt,
    matching,
    prompt_index,
)

DELIMITERS = ",;\t|"
_ONE_COLUMN = "\0"  # a delimiter that no text has
_HEADER_ROWS = 20  # how many rows with text are searched for the header
_SEP_LINE = re.compile(r'"?sep=([^"\n])"?[,;\t ]*\n?', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    has_title: bool


def table_entries(text: TextIO, delimiters: str, column: str | None, note: Note) -> Iterator[Entry]:
    header = find_header(text, delimiters, column) or _no_header(text, delimiters, column, note)
    if header.has_title:
        note(f"skipping what is above the header on line {header.line}")
    index = prompt_index(header.names, column, header.line, note)
    names = _field_names(header.names)
    spaced = len(names) > 1 and all(name.startswith(" ") for name in header.names[1:])  # typed as "a, b, c"
    for line, cells in _rows(text, header.delimiter, after=header.line, spaced=spaced):
        if [cell.strip() for cell in cells] == [name.strip() for name in header.names]:
            note("skipping rows that repeat the header")
            continue
        _check_width(line, cells, header, note)
        cells = cells[: len(names)] + [""] * (len(names) - len(cells))
        fields = {
            name: cell for name, given, cell in zip(names, header.names, cells, strict=True) if given.strip() or cell
        }
        fields.pop(names[index], None)
        yield Entry(line, _prompt(line, names[index], cells[index]), fields)


def find_header(text: TextIO, delimiters: str, column: str | None) -> Header | None:
    """The row that names the prompts' column, under whichever delimiter shows one."""
    text.seek(0)
    declared = _SEP_LINE.fullmatch(next(lines(text), ""))
    found = []
    for delimiter in declared[1] if declared else delimiters:
        with suppress(UnreadableError):  # the wrong delimiter, or a fault that reading the rows will name
            rows = _rows(text, delimiter, after=1 if declared else 0, strict=False)
            for line, cells, has_title in _possible_headers(rows, column):
                # A lone name, or "Prompts, March", may be a title above the true header.
                doubtful = len(_filled(cells)) < 2 or bool(matching(cells, ["prompts"]))
                header = Header(line, cells, delimiter if len(cells) > 1 else _ONE_COLUMN, has_title)
                found.append(((doubtful, line, -len(cells)), header))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _possible_headers(
    rows: Iterator[tuple[int, list[str]]], column: str | None
) -> Iterator[tuple[int, list[str], bool]]:
    """A name may be a mere value. So a row counts only if it is wider than those above, or set apart from them."""
    widest, next_line = 0, 1
    for above, (line, cells) in enumerate(islice(rows, 1 if column and column.isdigit() else _HEADER_ROWS)):
        width = len(_filled(cells))
        if matching(cells, PROMPT_NAMES if column is None else [column]):
            if width > widest or widest == 1 or line > next_line:
                yield line, cells, above > 0
        elif column is None and width > widest and matching(cells, LIKELY_NAMES):
            yield line, cells, above > 0
        widest = max(widest, 1 if matching(cells, ["prompts"]) else width)
        next_line = line + 1 + sum(cell.count("\n") for cell in cells)


def _filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def _no_header(text: TextIO, delimiters: str, column: str | None, note: Note) -> Header:
    """Numbers the columns if `column` is a number."""
    firsts = {each: next(_rows(text, each, strict=False), (1, [])) for each in delimiters}
    delimiter = max(firsts, key=lambda each: len(firsts[each][1]))
    line, cells = firsts[delimiter]
    if not cells:
        raise UnreadableError(line, "there is no header and no prompt")
    if column not in (numbers := [str(number + 1) for number in range(len(cells))]):
        raise UnreadableError(
            line,
            f"no column is called {column or 'prompt'!r}, and the first row is {excerpt(cells)}: "
            "give --column a name, or a number if there is no header",
        )
    note(f"reading line {line} as a prompt and not as a header, since --column is a number")
    return Header(0, numbers, delimiter if len(cells) > 1 else _ONE_COLUMN, has_title=False)


def _rows(
    text: TextIO, delimiter: str, *, after: int = 0, spaced: bool = False, strict: bool = True
) -> Iterator[tuple[int, list[str]]]:
    """The rows that have text and start after a line, each with the line that it starts on."""
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    text.seek(0)
    reader = csv.reader(lines(text), delimiter=delimiter, skipinitialspace=spaced, strict=strict)
    line = 1
    try:
        for cells in reader:
            if line > after and any(cell.strip() for cell in cells):
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as failure:
        if "field limit" in str(failure):
            raise UnreadableError(line, f"a cell has over {MAX_CHARACTERS:,} characters") from None
        problem = 'a quote does not close at the end of its cell: quote the whole cell, and write each " in it as ""'
        raise UnreadableError(line, problem) from None


def _field_names(given: list[str]) -> list[str]:
    """A column without a name of its own gets its number."""
    names: list[str] = []
    for number, name in enumerate(map(str.strip, given), 1):
        names.append(name if name and name not in names else f"{name or 'column'} {number}")
    return names


def _check_width(line: int, cells: list[str], header: Header, note: Note) -> None:
    width = len(header.names)
    if _filled(cells[width:]):
        problem = f"it has {len(cells)} cells for {width} columns: quote a cell that holds {header.delimiter!r}"
        raise UnreadableError(line, problem)
    if len(cells) == 1 < len(_filled(header.names)):
        problem = f"it has 1 cell for {width} columns: remove it if it is a remark, and quote a cell that spans lines"
        raise UnreadableError(line, problem)
    if _filled(header.names[len(cells) :]):
        note("some rows are short, so taking their last cells as empty")


def _prompt(line: int, name: str, cell: str) -> Any:
    if not matching([name], STRUCTURED_NAMES):
        return cell
    with suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(cell), list):
            return value
    raise UnreadableError(line, f"{name!r} must hold a JSON list, not {excerpt(cell)}")
