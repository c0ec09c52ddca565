"""Detects what the quotes in a TSV file mean. Spreadsheets quote cells as in CSV, and many other programs do not."""

import re
from collections.abc import Iterator
from enum import Enum, auto
from typing import TextIO

from rolltap.cli.commands.generate.prompts.entry import Note, UnreadableError
from rolltap.cli.commands.generate.prompts.rows import QuoteError, Quotes, Row, filled, rows

_CHOOSE = "give --quotes csv if quotes enclose cells, or --quotes text if they are part of the text"
# A spreadsheet may quote a cell that is empty, has a comma or a semicolon, or starts or ends with whitespace.
_NEEDS_QUOTES = re.compile(r"[,;]|^\s|\s$|^$")


class _Sign(Enum):
    """The evidence that one cell or row gives about the program that wrote the file."""

    JOINING = auto()  # reading its quotes as CSV would join lines that are each a complete row
    ENCLOSING = auto()  # the row is complete only if its quotes enclose a cell
    ESCAPED = auto()  # a quoted cell has a doubled quote, or is in the header
    BARE = auto()  # a quote is where a spreadsheet would have escaped it
    NEEDLESS = auto()  # a spreadsheet would not have quoted this cell
    PLAUSIBLE = auto()  # fits both meanings of the quotes


def find_quotes(text: TextIO, delimiter: str, header_line: int, width: int, note: Note) -> Quotes:
    """Returns what the file's quotes mean.

    `header_line` is 0 if there is no header. Raises if both meanings fit, or neither does.
    """
    first_lines: dict[_Sign, int] = {}
    try:
        for row in rows(text, delimiter, "csv", after=header_line - 1):
            for sign in _signs(row, delimiter, header_line, width):
                first_lines.setdefault(sign, row.line)
    except QuoteError as failure:
        if first_lines.keys() & {_Sign.ENCLOSING, _Sign.ESCAPED}:
            raise
        first_lines = {_Sign.BARE: failure.line or 1}

    if line := first_lines.get(_Sign.JOINING):
        raise UnreadableError(line, f"a quote here would join the next rows to this one: {_CHOOSE}")
    if _Sign.ENCLOSING in first_lines or not first_lines:
        return "csv"
    if _Sign.ESCAPED in first_lines:
        if _Sign.BARE in first_lines:
            problem = f"its quotes are not escaped as those on line {first_lines[_Sign.ESCAPED]} are: {_CHOOSE}"
            raise UnreadableError(first_lines[_Sign.BARE], problem)
        return "csv"
    if line := first_lines.get(_Sign.BARE) or first_lines.get(_Sign.NEEDLESS):
        note(f"line {line} is not quoted as a spreadsheet's is, so all quotes are text; --quotes csv takes them off")
        return "text"
    note(f"taking off the quotes around cells, as on line {first_lines[_Sign.PLAUSIBLE]}; --quotes text keeps them")
    return "csv"


def _signs(row: Row, delimiter: str, header_line: int, width: int) -> Iterator[_Sign]:
    source = "".join(row.source)
    if '"' not in source:
        return
    split = [line.split(delimiter) for line in row.source if line.strip()]
    if len(row.source) > 1:
        ends_are_whole = _is_whole(split[0], width) and _is_whole(split[-1], width)
        yield _Sign.JOINING if ends_are_whole and min(map(len, split)) >= min(width, 2) else _Sign.ENCLOSING
    elif len(split[0]) > len(row.cells):
        yield _Sign.BARE if len(row.cells) < width and _is_whole(split[0], width) else _Sign.ENCLOSING
    start = 0
    for cell in row.cells:
        quoted = source.startswith('"', start)
        start += len(cell) + 1 + (cell.count('"') + 2 if quoted else 0)
        if '"' in cell or (quoted and row.line == header_line):
            yield _Sign.ESCAPED if quoted else _Sign.BARE
        elif quoted:
            yield _Sign.NEEDLESS if header_line and not _NEEDS_QUOTES.search(cell) else _Sign.PLAUSIBLE


def _is_whole(cells: list[str], width: int) -> bool:
    return len(cells) >= width and not filled(cells[width:])
