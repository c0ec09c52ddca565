"""Reads prompts from a column of a CSV or TSV file."""

import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import TextIO

from rolltap.cli.commands.generate.prompts.decoding import lines
from rolltap.cli.commands.generate.prompts.entry import Entry, Note, UnreadableError, excerpt, matching
from rolltap.cli.commands.generate.prompts.fields import OTHER_NAMES, PROMPT_NAMES, entry_of, prompt_index
from rolltap.cli.commands.generate.prompts.rows import ONE_COLUMN, Quotes, Row, filled, line_ending, rows
from rolltap.cli.commands.generate.prompts.tsv_quotes import find_quotes

DELIMITERS = ",;\t|"
_TSV_DELIMITERS = "\t,;|"
_HEADER_ROWS = 20  # how many rows with text are searched for the header
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t ]*\r?\n?', re.IGNORECASE)


@dataclass(frozen=True)
class Header:
    line: int
    names: list[str]
    delimiter: str
    has_title: bool


def table_entries(text: TextIO, is_tsv: bool, column: str | None, quotes: Quotes | None, note: Note) -> Iterator[Entry]:
    """Yields an entry for each row.

    `text` must keep the file's line endings. If `quotes` is None, the meaning of a TSV file's quotes is detected from
    its content.
    """
    delimiters = _TSV_DELIMITERS if is_tsv else DELIMITERS
    header = find_header(text, delimiters, column, quotes or "csv") or _no_header(text, delimiters, column, note)
    if header.has_title:
        note(f"skipping what is above the header on line {header.line}")
    index = prompt_index(header.names, column, header.line, note)
    names = _field_names(header.names)
    spaced = len(names) > 1 and all(name.startswith(" ") for name in header.names[1:])  # typed as "a, b, c"
    if quotes is None and (header.delimiter == "\t" or (is_tsv and header.delimiter == ONE_COLUMN)):
        width = max(number for number, name in enumerate(header.names, 1) if name.strip())
        quotes = find_quotes(text, header.delimiter, header.line, width, note)
    text.seek(0)
    ending = line_ending(next(lines(text)))
    for row in rows(text, header.delimiter, quotes or "csv", after=header.line, spaced=spaced):
        line, cells = row.line, row.with_lf(ending)
        if cells != row.cells:
            note("line breaks inside cells are those that end the file's rows, so reading them as LF")
        if [cell.strip() for cell in cells] == [name.strip() for name in header.names]:
            note("skipping rows that repeat the header")
            continue
        _check_width(line, cells, header, note)
        cells = cells[: len(names)] + [""] * (len(names) - len(cells))
        fields = {
            name: cell for name, given, cell in zip(names, header.names, cells, strict=True) if given.strip() or cell
        }
        yield entry_of(line, names[index], {**fields, names[index]: cells[index]}, note, cells=True)


def find_header(text: TextIO, delimiters: str, column: str | None, quotes: Quotes) -> Header | None:
    """Finds the row that names the prompt column, trying each delimiter. Returns None if there is no such row."""
    text.seek(0)
    declared = _SEP_LINE.fullmatch(next(lines(text), ""))
    found = []
    for delimiter in declared[1] if declared else delimiters:
        with suppress(UnreadableError):  # the delimiter is wrong, or reading the rows will report the error
            table = rows(text, delimiter, quotes, after=1 if declared else 0, strict=False)
            for line, cells, has_title in _possible_headers(table, column):
                # A lone name, or "Prompts, March", may be a title above the true header.
                doubtful = len(filled(cells)) < 2 or bool(matching(cells, ["prompts"]))
                header = Header(line, cells, delimiter if len(cells) > 1 else ONE_COLUMN, has_title)
                found.append(((doubtful, line, -len(cells)), header))
    return min(found, key=lambda pair: pair[0])[1] if found else None


def _possible_headers(table: Iterator[Row], column: str | None) -> Iterator[tuple[int, list[str], bool]]:
    """Yields the line and the cells of each row that may be the header, and whether any rows are above it.

    A word such as "prompt" may also be an ordinary value. So a row counts only if it is wider than the rows above it,
    or set apart from them.
    """
    widest, next_line = 0, 1
    for above, (line, cells, source) in enumerate(islice(table, 1 if column and column.isdigit() else _HEADER_ROWS)):
        width = len(filled(cells))
        if matching(cells, PROMPT_NAMES if column is None else [column]):
            if width > widest or widest == 1 or line > next_line:
                yield line, cells, above > 0
        elif column is None and width > widest and matching(cells, OTHER_NAMES):
            yield line, cells, above > 0
        widest = max(widest, 1 if matching(cells, ["prompts"]) else width)
        next_line = line + len(source)


def _no_header(text: TextIO, delimiters: str, column: str | None, note: Note) -> Header:
    """For a table without a header, names the columns "1", "2" and so on. Raises unless `column` is such a name."""
    firsts = {each: next(rows(text, each, "csv", strict=False), Row(1, [], [])) for each in delimiters}
    delimiter = max(firsts, key=lambda each: len(firsts[each].cells))
    line, cells, _ = firsts[delimiter]
    if not cells:
        raise UnreadableError(line, "there is no header and no prompt")
    if column not in (numbers := [str(number + 1) for number in range(len(cells))]):
        raise UnreadableError(
            line,
            f"no column is called {column or 'prompt'!r}, and the first row is {excerpt(cells)}: "
            "give --column a name, or a number if there is no header",
        )
    note(f"reading line {line} as a prompt and not as a header, since --column is a number")
    return Header(0, numbers, delimiter if len(cells) > 1 else ONE_COLUMN, has_title=False)


def _field_names(given: list[str]) -> list[str]:
    """Returns a unique name for each column. A blank or repeated name gets the column's number."""
    names: list[str] = []
    for number, name in enumerate(map(str.strip, given), 1):
        names.append(name if name and name not in names else f"{name or 'column'} {number}")
    return names


def _check_width(line: int, cells: list[str], header: Header, note: Note) -> None:
    width = len(header.names)
    if filled(cells[width:]):
        problem = f"it has {len(cells)} cells for {width} columns: quote a cell that holds {header.delimiter!r}"
        raise UnreadableError(line, problem)
    if len(cells) == 1 < len(filled(header.names)):
        problem = f"it has 1 cell for {width} columns: remove it if it is a remark, and quote a cell that spans lines"
        raise UnreadableError(line, problem)
    if filled(header.names[len(cells) :]):
        note("some rows are short, so taking their last cells as empty")
