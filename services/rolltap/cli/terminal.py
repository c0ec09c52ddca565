"""Terminal output. Text from models and users is escaped, so that it cannot send commands to the terminal."""

import re
from collections.abc import Container, Iterator, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Replaces each unprintable character, line breaks included, with its Python escape."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in text)


def printable_lines(text: str) -> str:
    """Escapes control characters, but keeps newlines, tabs, and the spaces and joiners that scripts and emoji need."""
    return _CONTROLS.sub(lambda found: printable(found[0]), text)


def aligned(rows: Sequence[Sequence[str]], right: Container[int] = ()) -> Iterator[str]:
    """Yields one aligned line for each row.

    Lines ignore the terminal's width, because a truncated or wrapped value cannot be copied. `right` holds the indices
    of the columns to align right.
    """
    widths = [max(map(cell_len, column)) for column in zip(*rows, strict=True)]

    def padded(column: int, cell: str) -> str:
        gap = " " * (widths[column] - cell_len(cell))
        return gap + cell if column in right else cell + gap

    for row in rows:
        yield "  ".join(padded(column, cell) for column, cell in enumerate(row)).rstrip(" ")


def progress_bar(**settings: Any) -> Progress:
    """Returns a progress bar on standard error, which is hidden unless that is a terminal."""
    console, columns = Console(stderr=True), (*Progress.get_default_columns(), MofNCompleteColumn())
    return Progress(*columns, console=console, disable=not console.is_terminal, **settings)
