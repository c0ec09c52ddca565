"""Encodes and loads the stored parts that hold an exchange's arrays and text. See session_store.proto."""

import json
from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from rolltap._wire.tensors import Array
from rolltap.router.store.base import Store
from rolltap.v1.session_store_pb2 import StoredText

_DTYPES = {"I32": "<i4", "F32": "<f4", "U8": "u1"}


def prompt_part(first_request_id: str) -> str:
    return f"{first_request_id}-prompt"


def encode_part(arrays: Mapping[str, Array], text: StoredText) -> bytes:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}  # safetensors ignores strides
    return bytes(safetensors.numpy.save({**dense, "text": np.frombuffer(text.SerializeToString(), np.uint8)}))


async def load_part(store: Store, session_id: str, name: str) -> tuple[dict[str, Array], StoredText]:
    """Returns read-only views of the part. safetensors' own reader would copy it twice, and hold the GIL meanwhile."""
    data = await store.part(session_id, name)
    start = 8 + int.from_bytes(data[:8], "little")
    arrays: dict[str, Array] = {
        key: np.ndarray(entry["shape"], _DTYPES[entry["dtype"]], data, start + entry["data_offsets"][0])
        for key, entry in json.loads(data[8:start]).items()
    }
    return arrays, StoredText.FromString(arrays.pop("text").tobytes())
