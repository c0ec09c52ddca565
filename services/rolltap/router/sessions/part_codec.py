"""Encodes and loads the stored parts that hold an exchange's arrays and text. See session_store.proto."""

from collections.abc import Mapping

import numpy as np
import safetensors.numpy

from rolltap._wire.tensors import Array
from rolltap.router.store.base import Store
from rolltap.v1.session_store_pb2 import StoredText


def prompt_part(first_request_id: str) -> str:
    return f"{first_request_id}-prompt"


def encode_part(arrays: Mapping[str, Array], text: StoredText) -> bytes:
    dense = {name: np.ascontiguousarray(array) for name, array in arrays.items()}  # safetensors ignores strides
    return bytes(safetensors.numpy.save({**dense, "text": np.frombuffer(text.SerializeToString(), np.uint8)}))


async def load_part(store: Store, session_id: str, name: str) -> tuple[dict[str, Array], StoredText]:
    arrays = safetensors.numpy.load(await store.part(session_id, name))
    return arrays, StoredText.FromString(arrays.pop("text").tobytes())
