"""Parses a whole reply of SGLang's /generate, and reads its large values straight from the received bytes.

They are nearly all of a reply. A JSON parser would copy each base64 string, scan it and make a Python string of it, and
would make a list for each token's logprob. A value in any other form than SGLang's usual one is left to the parser.
"""

import secrets
import struct
from typing import Any, NamedTuple

import numpy as np
import orjson
import pybase64

from rolltap._wire.tensors import Array

_ENTRIES_KEY = b'"output_token_logprobs'
_KEYS = (b"_b64", b'"routed_experts', b'"indexer_topk', _ENTRIES_KEY)  # how they end
_MARK = secrets.token_hex(8)  # starts the name that takes a value's place, so that no server can send such a name


class Entries(NamedTuple):
    """The columns of a list of [logprob, token id, null]."""

    logprobs: Array
    token_ids: Array


class BodyArrays:
    """The large values of one body."""

    def __init__(self) -> None:
        self._taken: dict[str, Any] = {}

    def parse(self, body: bytes) -> Any:
        """Returns the body's JSON. Read its base64 strings with `decoded`, and its token logprobs with `entries`."""
        view, kept, copied, at = memoryview(body), list[bytes | memoryview](), 0, 0
        # JSON escapes the quotes inside a string, so no text can pass for one of these keys.
        while (colon := body.find(b'":', at)) >= 0:
            at = colon + 2
            if not body.endswith(_KEYS, 0, colon):
                continue
            read = _entries if body.endswith(_ENTRIES_KEY, 0, colon) else _base64
            try:
                value, end = read(body, at)
            except (ValueError, OverflowError, struct.error):
                continue
            name = f"{_MARK}:{len(self._taken)}"
            self._taken[name] = value
            kept += view[copied:at], b'"%b"' % name.encode()
            copied = at = end
        return orjson.loads(b"".join([*kept, view[copied:]]) if kept else body)

    def decoded(self, text: str) -> bytes:
        """Raises ValueError for a string that is not base64."""
        data: bytes | None = self._taken.get(text)
        return pybase64.b64decode(text, validate=True) if data is None else data

    def entries(self, value: Any) -> Entries | None:
        """None if `parse` left the list as it was."""
        return self._taken.get(value) if isinstance(value, str) else None


def _base64(body: bytes, start: int) -> tuple[bytes, int]:
    """Returns the bytes of the string at `start`, and where the string ends."""
    if not body.startswith(b'"', start):
        raise ValueError
    end = body.index(b'"', start + 1)
    return pybase64.b64decode(memoryview(body)[start + 1 : end], validate=True), end + 1


def _entries(body: bytes, start: int) -> tuple[Entries, int]:
    """Parses the list at `start` as one flat list. `pack` refuses a null, so each entry must have three items."""
    if not body.startswith(b"[[", start):
        raise ValueError
    end = body.rindex(b"null]]", start, body.index(b'"', start)) + 6
    nested = body[start + 1 : end - 1]
    flat = nested.replace(b"null],[", b"null,")
    items, count = orjson.loads(flat), (len(nested) - len(flat)) // 2 + 1
    if len(items) != 3 * count:
        raise ValueError
    logprobs, token_ids = struct.pack(f"{count}f", *items[::3]), struct.pack(f"{count}i", *items[1::3])
    return Entries(np.frombuffer(logprobs, np.float32), np.frombuffer(token_ids, np.int32)), end
