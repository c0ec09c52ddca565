"""A file of prompts in any format, which can be read more than once."""

import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, TextIO

from rolltap.cli.commands.generate.prompts.compression import GZIP_MAGIC, GZIP_SUFFIXES, decompressed
from rolltap.cli.commands.generate.prompts.decoding import check_decoding, decoded, find_encoding, lines
from rolltap.cli.commands.generate.prompts.entry import Entry, Note, UnreadableError
from rolltap.cli.commands.generate.prompts.json_values import json_entries
from rolltap.cli.commands.generate.prompts.rows import Quotes, line_ending
from rolltap.cli.commands.generate.prompts.tables import DELIMITERS, find_header, table_entries
from rolltap.cli.extras import check_extra

_SUFFIXES = {".jsonl": "json", ".ndjson": "json", ".json": "json", ".csv": "csv", ".tsv": "tsv", ".tab": "tsv"}
# Matches the start of an object with a key, of a list of numbers, or of an array of lists, objects or strings. A bare
# word in brackets, as in "[INST] Hi", is text.
_JSON_START = re.compile(r'\s*(\{\s*"|\[\s*([\[{"]|\d+\s*(,|\]\s*\n)))')
_PARQUET_MAGIC = b"PAR1"


def format_suffix(path: Path) -> str:
    """The extension that names a file's format, such as ".jsonl" for "train.jsonl.gz"."""
    return Path(path.stem).suffix if path.suffix.lower() in GZIP_SUFFIXES else path.suffix


@contextmanager
def rereadable(path: Path) -> Iterator[BinaryIO]:
    """Opens a file, or standard input for "-". A pipe is copied to a temporary file."""
    with ExitStack() as stack:
        file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        if file.seekable() and file.tell() == 0:
            yield file
        else:
            copy = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(file, copy)
            yield copy


class PromptFile:
    def __init__(
        self,
        file: BinaryIO,
        suffix: str,
        note: Note,
        *,
        format: str | None,
        column: str | None,
        encoding: str | None,
        quotes: Quotes | None = None,
    ) -> None:
        if _starts_with(file, GZIP_MAGIC):
            file = decompressed(file)
            if _starts_with(file, _PARQUET_MAGIC):  # Parquet needs to seek, which gzip does only by starting again
                raise UnreadableError(None, "this file is Parquet inside gzip: pipe it through zcat")
        self._file = file
        self._note = note
        self._column = column
        self._quotes = quotes
        if format == "parquet" or (not format and (suffix.lower() == ".parquet" or _starts_with(file, _PARQUET_MAGIC))):
            if encoding or quotes:
                raise UnreadableError(None, "--encoding and --quotes are not for Parquet")
            check_extra("parquet")
            self._format = "parquet"
            return
        self._encoding = encoding or find_encoding(file, note)
        with decoded(file, self._encoding) as text:
            check_decoding(text)
            self._format = format or _SUFFIXES.get(suffix.lower()) or self._find_format(text, suffix.lower())
        if quotes == "csv" and self._format not in ("csv", "tsv"):
            raise UnreadableError(1, "--quotes csv is for tables: give --format csv or tsv")

    def __iter__(self) -> Iterator[Entry]:
        if self._format == "parquet":
            from rolltap.cli.commands.generate.prompts.parquet import parquet_entries

            yield from parquet_entries(self._file, self._column, self._note)
            return
        is_json = self._format in ("json", "jsonl")
        with decoded(self._file, self._encoding, keep_endings=not is_json) as text:
            if is_json:
                yield from json_entries(text, self._column, self._note)
            elif self._format in ("csv", "tsv"):
                yield from table_entries(text, self._format == "tsv", self._column, self._quotes, self._note)
            else:
                yield from self._text_entries(text)

    def _text_entries(self, text: TextIO) -> Iterator[Entry]:
        ends_in_cr = set()
        for number, line in enumerate(lines(text), 1):
            if (prompt := line.rstrip("\r\n")).strip():
                if prompt[-1].isspace():
                    self._note("some lines end in a space, which stays in the prompt")
                if ending := line_ending(line):
                    ends_in_cr.add(ending == "\r")
                yield Entry(number, prompt)
        if len(ends_in_cr) > 1:
            self._note("a lone CR ends a prompt, as LF does; only a table or JSON can hold one inside a prompt")

    def _find_format(self, text: TextIO, suffix: str) -> str:
        text.seek(0)
        head = text.read(1 << 16).lstrip("\ufeff")
        line = head.count("\n", 0, len(head) - len(head.lstrip())) + 1
        if _JSON_START.match(head):
            if suffix == ".txt" and self._column is None:
                raise UnreadableError(line, "this may be JSON or text: give --format jsonl or --format text")
            return "json"
        if self._column is not None:
            return "csv"
        if _is_json_string(head.lstrip().partition("\n")[0]):
            raise UnreadableError(line, "the quotes may be JSON's, CSV's or the prompt's: give --format")
        if header := find_header(text, DELIMITERS, None, self._quotes or "csv"):
            if len(header.names) == 1 or header.has_title or (suffix == ".txt" and header.delimiter != "\t"):
                raise UnreadableError(header.line, "this may be a header or a prompt: give --format csv or text")
            self._note("reading it as a table; --format text makes each line a prompt")
            return "csv"
        return "text"


def _starts_with(file: BinaryIO, magic: bytes) -> bool:
    file.seek(0)
    return file.read(len(magic)) == magic


def _is_json_string(line: str) -> bool:
    try:
        return line.startswith('"') and bool(json.loads(line))
    except ValueError:
        return False
