"""Splits a table's text into rows of cells."""

import csv
import re
from collections.abc import Iterator
from typing import Literal, NamedTuple, TextIO, TypeAlias

from rolltap.cli.commands.generate.prompts.decoding import lines
from rolltap.cli.commands.generate.prompts.entry import MAX_CHARACTERS, UnreadableError

Quotes: TypeAlias = Literal["csv", "text"]
"""Whether quotes enclose cells, as a spreadsheet writes them, or are part of the text."""

ONE_COLUMN = "\0"  # a delimiter that never occurs, for a table with one column
_LINE_END = re.compile(r"\r\n|\r|\n")


class QuoteError(UnreadableError):
    def __init__(self, line: int) -> None:
        advice = 'quote the whole cell and write each " in it as "", or give --quotes text'
        super().__init__(line, f"a quote does not close at the end of its cell: {advice}")


class Row(NamedTuple):
    line: int
    cells: list[str]
    source: list[str]
    """The row's lines as the file has them, with their endings."""

    def with_lf(self, usual_ending: str) -> list[str]:
        """Returns the cells with the file's own line ending replaced by LF. Other line endings stay as text."""
        ending = line_ending(self.source[-1]) or usual_ending
        if len(self.source) == 1 or ending == "\n":
            return self.cells
        return [_LINE_END.sub(lambda end: "\n" if end[0] == ending else end[0], cell) for cell in self.cells]


def line_ending(line: str) -> str:
    return line[len(line.rstrip("\r\n")) :]


def filled(cells: list[str]) -> list[str]:
    return [cell for cell in cells if cell.strip()]


def rows(
    text: TextIO, delimiter: str, quotes: Quotes, *, after: int = 0, spaced: bool = False, strict: bool = True
) -> Iterator[Row]:
    """Yields the rows that are not blank and start after line `after`."""
    csv.field_size_limit(max(MAX_CHARACTERS, csv.field_size_limit()))
    text.seek(0)
    source: list[str] = []

    def noted_lines() -> Iterator[str]:
        for each in lines(text):
            source.append(each)
            yield each

    reader = csv.reader(
        noted_lines(),
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quotes == "csv" else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=strict,
    )
    line = 1
    try:
        for cells in reader:
            if line > after and filled(cells):
                yield Row(line, cells, source.copy())
            source.clear()
            line = reader.line_num + 1
    except csv.Error as failure:
        if "field limit" in str(failure):
            raise UnreadableError(line, f"a cell has over {MAX_CHARACTERS:,} characters") from None
        raise QuoteError(line) from None
