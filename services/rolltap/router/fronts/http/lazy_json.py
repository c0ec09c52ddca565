"""JSON values that are made only when they are sent, a piece at a time.

Nested logprobs take about 500 bytes and 5 microseconds for each candidate as Python objects, so a long reply must never
exist whole. A cost is about the number of JSON values that something makes.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import orjson
import pybase64

from rolltap._wire.tensors import Array

# The cost that one encoder makes at once, which takes a few milliseconds.
_PIECE_COST = 32_768
# Copying or base64-encoding this many bytes takes about as long as making one value.
BYTES_PER_COST = 256
_BASE64_BYTES = 3 << 18  # a multiple of 3, so that the pieces need no padding
# JSON text never holds this byte, so it can mark the places of the values that were left out.
_GAP = b"\0"


class Later:
    """The value that `make` returns, which may hold further lazy values. `make` may run on another thread."""

    def __init__(self, cost: int, make: Callable[[], Any]) -> None:
        self.cost = cost
        self.make = make

    def pieces(self) -> Iterator[bytes]:
        yield from expand(Encoder().encode(self.make()))


class Joined(Later):
    """An array with the items of several lists."""

    def __init__(self, lists: Sequence[Later]) -> None:
        super().__init__(sum(each.cost for each in lists), lambda: [item for each in lists for item in each.make()])
        self._lists = lists

    def pieces(self) -> Iterator[bytes]:
        separator = b""
        yield b"["
        for each in self._lists:
            if items := each.make():
                parts: list[Any] = Encoder().encode(items)
                parts[0] = separator + parts[0][1:]
                parts[-1] = parts[-1][:-1]
                separator = b","
                yield from expand(parts)
        yield b"]"


class Base64(Later):
    """A string with the bytes of an array."""

    def __init__(self, array: Array) -> None:
        super().__init__(array.nbytes // BYTES_PER_COST, lambda: self.letters().decode())
        self._array = array

    def letters(self) -> bytes:
        """The string without its quotes."""
        return pybase64.b64encode(self._data())

    def pieces(self) -> Iterator[bytes]:
        data = self._data()
        yield b'"'
        for start in range(0, len(data), _BASE64_BYTES):
            yield pybase64.b64encode(data[start : start + _BASE64_BYTES])
        yield b'"'

    def _data(self) -> memoryview:
        return np.ascontiguousarray(self._array).reshape(-1).view(np.uint8).data


def array_of(items: Iterable[Later]) -> Joined:
    def alone(item: Later) -> Later:
        return Later(item.cost, lambda: [item.make()])

    return Joined(list(map(alone, items)))


def in_slices(count: int, item_cost: int, make: Callable[[slice], list[Any]]) -> list[Later]:
    """The lists, for `Joined`, of an array of `count` items. `make` returns the items of a slice."""
    step = max(_PIECE_COST // max(item_cost, 1), 1)
    cuts = (slice(start, min(start + step, count)) for start in range(0, count, step))
    return [Later((cut.stop - cut.start) * item_cost, partial(make, cut)) for cut in cuts]


Parts: TypeAlias = list[bytes | Later]


class Encoder:
    """Makes lazy values in their order until it has spent one piece's cost, and leaves the rest for `expand`."""

    def __init__(self) -> None:
        self._allowance = _PIECE_COST
        self._left_out: Parts = []

    def encode(self, value: Any) -> Parts:
        """Returns the pieces of the JSON text. The first and the last are not lazy. orjson writes -inf as null."""
        text = orjson.dumps(value, default=self._make)
        if not self._left_out:
            return [text]
        first, *rest = text.split(_GAP)
        left_out, self._left_out = self._left_out, []
        return [first, *(part for pair in zip(left_out, rest, strict=True) for part in pair)]

    def _make(self, value: Later) -> Any:
        self._allowance -= value.cost
        if self._allowance < 0:
            self._left_out.append(value)
            return orjson.Fragment(_GAP)
        if isinstance(value, Base64):  # orjson would scan it for characters to escape, and copy it as its buffer grows
            self._left_out.append(value.letters())
            return orjson.Fragment(b'"%b"' % _GAP)
        return value.make()


def expand(parts: Iterable[bytes | Later]) -> Iterator[bytes]:
    for part in parts:
        if isinstance(part, bytes):
            yield part
        else:
            yield from part.pieces()
