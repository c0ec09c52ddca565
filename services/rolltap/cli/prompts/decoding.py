"""From a file's bytes to its lines."""

import codecs
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO, TextIO

from rolltap.cli.prompts.entry import MAX_CHARACTERS, TOO_LONG, Note, UnreadableError, excerpt

# UTF-32's come first, since one begins with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_NOT_TEXT = {
    b"PK\x03\x04": "a workbook or a zip file: save it as CSV",
    b"\xd0\xcf\x11\xe0": "a workbook: save it as CSV",
    b"\x1f\x8b": "compressed: pipe it through zcat",
    b"PAR1": "Parquet: save it as JSON Lines",
    b"{\\rtf": "rich text: save it as plain text",
}
# Bytes that do not decode become this lone surrogate, so that their line can be named.
_BAD = "\udfff"
codecs.register_error("rolltap-mark", lambda failure: (_BAD, getattr(failure, "end", 0)))
_BLOCK = 1 << 16
_WORD = re.compile(r"\S+", re.ASCII)  # a no-break space may be the only sign of Windows-1252


def find_encoding(file: BinaryIO, note: Note) -> str:
    file.seek(0)
    head = file.read(4096)
    for magic, kind in _NOT_TEXT.items():
        if head.startswith(magic):
            raise UnreadableError(1, f"this file is {kind}")
    for mark, encoding in _MARKS.items():
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 4 * min(even, odd)):
        return "utf-16-be" if even > odd else "utf-16-le"
    if not _is_windows_1252(file):
        return "utf-8"
    with decoded(file, "cp1252") as text:
        example = next(word for line in lines(text) for word in _WORD.findall(line) if not word.isascii())
    note(f"it is not UTF-8, so reading it as Windows-1252, as in {excerpt(example)}; --encoding chooses another")
    return "cp1252"


def _is_windows_1252(file: BinaryIO) -> bool:
    """Damaged UTF-8 has valid sequences too, and the encodings of other scripts have whole words of high bytes."""
    found = False
    with decoded(file, "utf-8") as text:
        while block := text.read(_BLOCK):
            if _BAD * 4 in block or not block.replace(_BAD, "").isascii():
                return False
            found |= _BAD in block
    return found


@contextmanager
def decoded(file: BinaryIO, encoding: str) -> Iterator[TextIO]:
    """The file from its start. Every kind of line ending reads as LF."""
    file.seek(0)
    text = io.TextIOWrapper(file, encoding, errors="rolltap-mark")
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
