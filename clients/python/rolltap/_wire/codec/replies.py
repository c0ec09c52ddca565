"""Encodes chunks for the router's callers, as pieces that one `bytes.join` copies into the reply."""

import math
import struct
from collections.abc import Callable
from functools import lru_cache
from typing import Any, TypeAlias

import numpy as np

from rolltap._wire.chunks import Chunk
from rolltap._wire.codec.fields import field_opening, varint
from rolltap._wire.codec.packed import Layout, Packed
from rolltap._wire.output_arrays import READOUT_PREFIX, kind_of
from rolltap._wire.stamps import read_stamp
from rolltap._wire.tensors import DATA_TYPES, Shape
from rolltap.v1.chat_pb2 import ChatChunk
from rolltap.v1.generation_pb2 import FinishReason, RolloutChunk
from rolltap.v1.tensor_pb2 import Tensor

_REQUEST_ID, _TEXT = RolloutChunk.REQUEST_ID_FIELD_NUMBER, RolloutChunk.TEXT_FIELD_NUMBER
_INDEX_TAG = RolloutChunk.INDEX_FIELD_NUMBER << 3
# Up to this size, copying a chunk's arrays costs less than making views of them.
_SMALL_BYTES = 4096

_Split: TypeAlias = Callable[[bytes, int], tuple[bytes, ...]]


def chunk_field(number: int, chunk: Chunk) -> list[Any]:
    """The pieces that, joined, encode `chunk` as a RolloutChunk in field `number` of an outer message.

    Each piece's `len` is its size in bytes.
    """
    arrays, text = chunk.arrays, chunk.text.encode()
    head = _index_field(chunk.index)
    head += _head(chunk.finish_reason, chunk.weight_version, chunk.cached_tokens, chunk.captured)
    if chunk.request_id:
        request_id = chunk.request_id.encode()
        head += field_opening(_REQUEST_ID, len(request_id)) + request_id
    if type(arrays) is Packed and (layout := arrays.layout).nbytes <= _SMALL_BYTES:
        template, split = _template(number, layout, len(head), len(text))
        return [template % ((head, text) + split(arrays.data, arrays.start))]  # noqa: RUF005 (quicker than unpacking)
    head += _text_opening(len(text))
    pieces: list[Any] = [b"", head, text]
    size = len(head) + len(text)
    for name, array in arrays.items():
        opening, dtype, field_size = _tensor_field(name, array.shape)
        pieces += (opening, np.ascontiguousarray(array, dtype).ravel().view(np.uint8))
        size += field_size
    pieces[0] = field_opening(number, size)
    return pieces


def chat_chunk_field(number: int, chunk: Chunk) -> list[Any]:
    """`chunk_field` for a ChatChunk."""
    pieces = chunk_field(ChatChunk.ROLLOUT_FIELD_NUMBER, chunk)
    if delta := chunk.delta:
        rest = ChatChunk(reasoning_content=delta.reasoning_content, content=delta.content, tool_calls=delta.tool_calls)
        pieces.append(rest.SerializeToString())
    size = sum(map(len, pieces))
    return [field_opening(number, size), *pieces]


@lru_cache(maxsize=4096)
def _index_field(index: int) -> bytes:
    return b"%c%b" % (_INDEX_TAG, varint(index)) if index else b""


@lru_cache(maxsize=4096)
def _head(finish_reason: FinishReason, weight_version: str, cached_tokens: int, captured: bool) -> bytes:
    """The fields of a RolloutChunk that seldom change from one token to the next."""
    return RolloutChunk(
        finish_reason=finish_reason,
        cached_tokens=cached_tokens,
        captured=captured,
        **read_stamp(weight_version).fields(),
    ).SerializeToString()


@lru_cache(maxsize=4096)
def _tensor_field(name: str, shape: Shape) -> tuple[bytes, np.dtype[Any], int]:
    """For a tensor field of RolloutChunk: the bytes before its data, the data's dtype, and the whole field's size."""
    dtype = kind_of(name).dtype
    size = math.prod(shape) * dtype.itemsize
    inner = Tensor(dtype=DATA_TYPES[dtype], shape=shape).SerializeToString()
    inner += field_opening(Tensor.DATA_FIELD_NUMBER, size)
    if name.startswith(READOUT_PREFIX):  # an entry of the map, whose fields are 1, the key, and 2, the value
        key, number = name.removeprefix(READOUT_PREFIX).encode(), RolloutChunk.READOUTS_FIELD_NUMBER
        inner = field_opening(1, len(key)) + key + field_opening(2, len(inner) + size) + inner
    else:
        number = RolloutChunk.DESCRIPTOR.fields_by_name[name].number
    opening = field_opening(number, len(inner) + size) + inner
    return opening, dtype, len(opening) + size


@lru_cache(maxsize=4096)
def _template(number: int, layout: Layout, head_size: int, text_size: int) -> tuple[bytes, _Split]:
    """Returns a bytes template for a whole chunk, and a function that splits the packed data into each array's bytes.

    The template has a %b for the head, for the text and for each array.
    """
    openings = [_text_opening(text_size), *(_tensor_field(name, shape)[0] for name, shape in layout.shapes.items())]
    size = head_size + text_size + layout.nbytes + sum(map(len, openings))
    template = b"".join(each.replace(b"%", b"%%") + b"%b" for each in [field_opening(number, size), *openings])
    sizes = "".join(f"{place.end - place.start}s" for place in layout.places.values())
    return template, struct.Struct(sizes).unpack_from


def _text_opening(size: int) -> bytes:
    return field_opening(_TEXT, size) if size else b""
