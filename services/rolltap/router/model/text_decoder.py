"""Turns token ids into text, piece by piece."""

import codecs
from collections.abc import Sequence
from functools import cached_property
from operator import itemgetter

import numpy as np

from rolltap._wire.tensors import Array

# From this many tokens on, an array of ids is decoded faster than a list.
ARRAY_TOKENS = 32

# The bytes 0xFD to 0xFF are never valid in UTF-8, and each decodes as one U+FFFD. So two are free to be markers.
_PADDING, _LONG = b"\xff", b"\xfe"
_WITHOUT_MARKERS = bytes.maketrans(_PADDING + _LONG, b"\xfd\xfd")
_WIDTH = 16


class TextTable:
    """Each token's bytes."""

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self.token_bytes = token_bytes

    def join(self, token_ids: Array) -> bytes:
        """Bytes that decode as these tokens' do. Raises IndexError for an id past the vocabulary."""
        rows, is_long = self._rows
        data: bytes = rows.take(token_ids).tobytes().translate(None, _PADDING)
        if _LONG not in data:
            return data
        *before, last = data.split(_LONG)
        long_ids = token_ids[is_long.take(token_ids)].tolist()
        return b"".join([short + self.token_bytes[at] for short, at in zip(before, long_ids, strict=True)]) + last

    @cached_property
    def _rows(self) -> tuple[Array, Array]:
        """A padded row for each token, and whether the token is too long for its row.

        A look-up costs one cache miss here, where a list of bytes costs two and a write.
        """
        rows = (_LONG if len(data) > _WIDTH else data.translate(_WITHOUT_MARKERS) for data in self.token_bytes)
        table = b"".join([row.ljust(_WIDTH, _PADDING) for row in rows])
        return np.frombuffer(table, f"V{_WIDTH}"), np.frombuffer(table, np.uint8)[::_WIDTH] == _LONG[0]


class TextDecoder:
    """Decodes one rollout piece by piece, in linear time. What it has returned never changes."""

    __slots__ = ("_table", "_token_bytes", "_unfinished")

    def __init__(self, table: TextTable) -> None:
        self._table = table
        self._token_bytes = table.token_bytes
        self._unfinished = b""  # the start of a UTF-8 character

    def copy(self) -> "TextDecoder":
        twin = TextDecoder(self._table)
        twin._unfinished = self._unfinished
        return twin

    def hides(self, token_id: int) -> bool:
        return not self._token_bytes[token_id]

    def decode(self, token_ids: Sequence[int], last: bool) -> str:
        """Raises IndexError for an id past the vocabulary."""
        data = self._unfinished
        if len(token_ids) == 1:
            data += self._token_bytes[token_ids[0]]
        elif token_ids:  # itemgetter does the look-ups in one C loop, where their cache misses overlap
            data += b"".join(itemgetter(*token_ids)(self._token_bytes))
        text, used = codecs.utf_8_decode(data, "replace", last)
        self._unfinished = data[used:]
        return text

    def decode_array(self, token_ids: Array, last: bool) -> str:
        """As `decode`, for unsigned ids."""
        text, used = codecs.utf_8_decode(data := self._unfinished + self._table.join(token_ids), "replace", last)
        self._unfinished = data[used:]
        return text
