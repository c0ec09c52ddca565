"""Sends a safetensors file a piece at a time. The safetensors library needs whole tensors, and copies them twice."""

import asyncio
import math
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson
from aiohttp import web

from rolltap._wire.channels import MIB
from rolltap._wire.tensors import Array, Shape
from rolltap.router.fronts.http.sending import sending, write


@dataclass(frozen=True)
class Streamed:
    dtype: np.dtype[Any]
    shape: Shape
    pieces: Callable[[], AsyncGenerator[Array, None]]  # yields the tensor's rows in order


async def send_tensors(http: web.Request, tensors: Mapping[str, Array | Streamed]) -> web.StreamResponse:
    ordered = sorted(tensors.items(), key=lambda item: -item[1].dtype.itemsize)  # so that every tensor is aligned
    entries, end = {}, 0
    for name, tensor in ordered:
        dtype = tensor.dtype
        start, end = end, end + math.prod(tensor.shape) * dtype.itemsize
        kind = f"{dtype.kind.upper()}{8 * dtype.itemsize}"
        entries[name] = {"dtype": kind, "shape": tensor.shape, "data_offsets": [start, end]}
    header = orjson.dumps(entries)
    header += b" " * (-len(header) % 8)

    response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
    response.content_length = 8 + len(header) + end
    async with sending(http, response):
        await write(response, len(header).to_bytes(8, "little") + header)
        for _, tensor in ordered:
            if isinstance(tensor, Streamed):
                async with aclosing(tensor.pieces()) as pieces:
                    async for piece in pieces:
                        await _write_rows(response, piece)
            else:
                await _write_rows(response, tensor)
    return response


async def _write_rows(response: web.StreamResponse, array: Array) -> None:
    step = max(MIB // max(array[:1].nbytes, 1), 1)
    for start in range(0, len(array), step):
        await write(response, array[start : start + step].tobytes())
        await asyncio.sleep(0)  # a write returns at once while the reader keeps up
