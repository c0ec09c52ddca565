"""From a file's bytes to its lines."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

import charset_normalizer

from rolltap.cli.commands.generate.prompts.entry import MAX_CHARACTERS, TOO_LONG, Note, UnreadableError, excerpt

_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip file: save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook: save it as CSV",
    b"\x1f\x8b": "compressed twice: pipe it through zcat",
    b"\x28\xb5\x2f\xfd": "compressed with Zstandard: pipe it through zstdcat",
    b"\xfd7zXZ": "compressed with xz: pipe it through xzcat",
    b"PAR1": "Parquet: leave out --format",
    b"{\\rtf": "rich text: save it as plain text",
}
# Bytes that do not decode become this lone surrogate, so that their line can be named.
_BAD = "\udfff"
codecs.register_error("rolltap-mark", lambda failure: (_BAD, getattr(failure, "end", 0)))
_BLOCK = 1 << 16
_MAX_DETECTED_BYTES = 256 << 20
_WORD = re.compile(r"\S+", re.ASCII)  # a no-break space may be the only sign of Windows-1252


def find_encoding(file: BinaryIO, note: Note) -> str:
    """A file that is not UTF-8 is held in memory while its encoding is detected."""
    file.seek(0)
    head = file.read(8)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UnreadableError(1, f"this file is {kind}")
    line, character = _first_non_ascii(file)
    if character != _BAD:
        return "utf-8"
    file.seek(0)
    if len(data := file.read(_MAX_DETECTED_BYTES + 1)) > _MAX_DETECTED_BYTES:
        raise UnreadableError(line, "it is not UTF-8, and is too large to detect another: give the file's --encoding")
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=1.0).best()
    if match is None:
        raise UnreadableError(line, "it is not UTF-8, UTF-16, UTF-32 or Windows-1252: give the file's --encoding")
    if match.encoding == "cp1252":
        example = next(word[0] for word in _WORD.finditer(str(match)) if not word[0].isascii())
        note(f"it is not UTF-8, so reading it as Windows-1252, as in {excerpt(example)}; --encoding chooses another")
    return match.encoding


def _first_non_ascii(file: BinaryIO) -> tuple[int, str]:
    """The line and the character, when the file is read as UTF-8. The character is empty if all are ASCII."""
    line = 1
    with decoded(file, "utf-8") as text:
        while block := text.read(_BLOCK):
            if found := re.search(r"[^\0-\x7f]", block):
                return line + block.count("\n", 0, found.start()), found[0]
            line += block.count("\n")
    return line, ""


@contextmanager
def decoded(file: BinaryIO, encoding: str, *, keep_endings: bool = False) -> Iterator[TextIO]:
    """The file from its start. Without `keep_endings`, every kind of line ending reads as LF."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="rolltap-mark", newline="" if keep_endings else None)
    try:
        yield text
    except UnicodeError as failure:  # such as UTF-16 without its mark, which no error handler is asked about
        raise UnreadableError(1, f"it is not {encoding} text ({failure}): give the file's --encoding") from None
    finally:
        if not file.closed:
            text.detach()


def check_decoding(text: TextIO) -> None:
    line = 1
    while block := text.read(_BLOCK):
        if bad := re.search(f"[{_BAD}\0]", block):
            line += block.count("\n", 0, bad.start())
            problem = f"it is not {text.encoding} text" if bad[0] == _BAD else "it holds a NUL character"
            raise UnreadableError(line, f"{problem}: correct it, or give the file's --encoding")
        line += block.count("\n")


def lines(text: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: text.readline(MAX_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_CHARACTERS:
            raise UnreadableError(number, TOO_LONG)
        yield line.lstrip("\ufeff")  # files that were joined keep their byte-order marks
