"""Encodes and loads the stored parts that hold an exchange's arrays and text. See session_store.proto."""

import asyncio
from collections.abc import Mapping
from functools import partial

import numpy as np
import orjson

from rolltap._wire.channels import MIB
from rolltap._wire.output_arrays import PASS_ARRAYS
from rolltap._wire.tensors import Array
from rolltap.router.store.base import Store
from rolltap.v1.session_store_pb2 import StoredText

_DTYPES = {"I32": "<i4", "F32": "<f4", "I16": "<i2", "I8": "i1", "U8": "u1"}
_NAMES = {np.dtype(dtype): name for name, dtype in _DTYPES.items()}


def prompt_part(first_request_id: str) -> str:
    return f"{first_request_id}-prompt"


def encode_part(arrays: Mapping[str, Array], text: StoredText) -> bytes:
    """Writes a safetensors file. safetensors' own writer would copy the arrays three times."""
    stored = {name: _narrowed(array) if name in PASS_ARRAYS else array for name, array in arrays.items()}
    stored["text"] = np.frombuffer(text.SerializeToString(), np.uint8)
    header, data, at = {}, [], 0
    for name, array in sorted(stored.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
        header[name] = {
            "dtype": _NAMES[array.dtype],
            "shape": array.shape,
            "data_offsets": (at, at := at + array.nbytes),
        }
        data.append(np.ascontiguousarray(array))
    head = orjson.dumps(header)
    head += b" " * (-len(head) % 8)
    return b"".join([len(head).to_bytes(8, "little"), head, *data])  # type: ignore[list-item]


def _narrowed(rows: Array) -> Array:
    """Expert ids are most of a part, and fit in one or two bytes."""
    most = max(int(rows.max(initial=0)), -1 - int(rows.min(initial=0)))
    return rows.astype(np.int8 if most < 1 << 7 else np.int16) if most < 1 << 15 else rows


async def load_part(store: Store, session_id: str, name: str) -> tuple[dict[str, Array], StoredText]:
    """Returns read-only views of the part, but for narrowed rows, which it widens.

    safetensors' own reader would copy the part twice, and hold the GIL meanwhile.
    """
    data = await store.part(session_id, name)
    start = 8 + int.from_bytes(data[:8], "little")
    arrays: dict[str, Array] = {
        key: np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], data, start + entry["data_offsets"][0])
        for key, entry in orjson.loads(data[8:start]).items()
    }
    for key in PASS_ARRAYS & arrays.keys():
        widen = partial(arrays[key].astype, np.int32, copy=False)
        arrays[key] = await asyncio.to_thread(widen) if len(data) > MIB else widen()
    return arrays, StoredText.FromString(arrays.pop("text").tobytes())
