"""Reads the token ids of a large body straight into arrays.

As Python objects, 64 MiB of ids would take over 1 GB, and parsing them in one call would hold the GIL for a second.
"""

import re
from typing import Annotated, TypeAlias

import numpy as np
import pydantic

from rolltap._wire.tensors import Array
from rolltap.serving.rpc.size_limits import MAX_JSON_PARTS

Int32 = Annotated[int, pydantic.Field(ge=-(1 << 31), lt=1 << 31)]
# A list of token ids in a body. It is an array if `find_token_lists` has read it.
TokenList: TypeAlias = list[Int32] | pydantic.InstanceOf[np.ndarray]

_SLICE_BYTES = 1 << 14  # the event loop may wait for one slice after each of its system calls
_IDS = pydantic.TypeAdapter(Annotated[list[Int32], pydantic.Field(min_length=1, fail_fast=True)])
_SPACE = rb"[ \t\n\r]*"
_VALUE = re.compile(_SPACE + b":" + _SPACE + rb"(\[)" + _SPACE + rb"(\[)?")
_AFTER_ROW = re.compile(_SPACE + rb"(?:," + _SPACE + rb"(\[)|\])")


def find_token_lists(text: bytes, name: str) -> tuple[slice, Array | list[Array]] | None:
    """Finds the first key `name`, and returns the place and the value of its list of ids, or list of such lists.

    Returns None if the value is anything else, such as text. The key may be at any depth.
    """
    key = f'"{name}"'.encode()
    if (at := text.find(key)) < 0 or not (value := _VALUE.match(text, at + len(key))):
        return None
    try:
        if not value[2]:
            end = text.index(b"]", value.end())
            return slice(value.start(1), end + 1), _ids(text, value.end(), end)
        rows, start = list[Array](), value.end()
        while len(rows) < MAX_JSON_PARTS and (after := _AFTER_ROW.match(text, (end := text.index(b"]", start)) + 1)):
            rows.append(_ids(text, start, end))
            if not after[1]:
                return slice(value.start(1), after.end()), rows
            start = after.end()
    except ValueError:
        return None
    return None


def _ids(text: bytes, start: int, end: int) -> Array:
    slices = []
    while start <= end:
        comma = text.find(b",", start + _SLICE_BYTES, end)
        cut = end if comma < 0 else comma
        slices.append(np.array(_IDS.validate_json(b"[%b]" % text[start:cut], strict=True), np.int32))
        start = cut + 1
    return np.concatenate(slices)
