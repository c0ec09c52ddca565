"""Reads a gzip file as the file inside it."""

import gzip
import zlib
from typing import BinaryIO, cast

from rolltap.cli.commands.generate.prompts.entry import UnreadableError

GZIP_MAGIC = b"\x1f\x8b"
GZIP_SUFFIXES = (".gz", ".gzip")
MAX_BYTES = 8 << 30
_BLOCK = 1 << 20


def decompressed(file: BinaryIO) -> BinaryIO:
    """Checks the whole file, and returns a view that decompresses as it is read, so that nothing is put on disk."""
    file.seek(0)
    inner, size = gzip.GzipFile(fileobj=file, mode="rb"), 0
    try:
        while block := inner.read(_BLOCK):
            if (size := size + len(block)) > MAX_BYTES:
                raise UnreadableError(
                    None, f"it holds over {MAX_BYTES >> 30} GiB, the most for gzip: decompress it first"
                )
    except (gzip.BadGzipFile, EOFError, zlib.error) as failure:
        raise UnreadableError(None, f"its gzip data is damaged or cut short ({failure})") from None
    return cast(BinaryIO, inner)
