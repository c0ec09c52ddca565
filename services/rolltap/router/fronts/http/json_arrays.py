"""Writes arrays of token ids and logprobs as JSON arrays."""

from itertools import pairwise
from typing import Any

import numpy as np

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.lazy_json import Joined, in_slices

# JSON has no infinity, so a logprob of -inf is sent as this value.
IMPOSSIBLE = -9999.0


def numbers(array: Array) -> Joined:
    """A vector as a JSON array, with IMPOSSIBLE in place of -inf."""
    return Joined(in_slices(len(array), 1, lambda cut: _listed(array[cut])))


def by_token(sizes: Array, survivors: Array) -> Joined:
    """A sampling mask's ids or logprobs as a JSON array, with a list of `sizes[t]` items for each token t."""
    offsets = np.pad(sizes, (1, 0)).cumsum()

    def rows(cut: slice) -> list[list[Any]]:
        ends = offsets[cut.start : cut.stop + 1]
        items = _listed(survivors[ends[0] : ends[-1]])
        return [items[start:end] for start, end in pairwise((ends - ends[0]).tolist())]

    return Joined(in_slices(len(sizes), int(sizes.max(initial=1)), rows))


def _listed(array: Array) -> list[Any]:
    return finite(array) if array.dtype.kind == "f" else list(array.tolist())


def finite(logprobs: Array) -> list[Any]:
    """Converts logprobs to nested lists that JSON can hold, with IMPOSSIBLE in place of -inf."""
    values: list[Any] = without_inf(logprobs).tolist()
    return values


def without_inf(logprobs: Array) -> Array:
    return np.where(logprobs == -np.inf, np.float32(IMPOSSIBLE), logprobs)
