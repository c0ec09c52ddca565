"""Stores the arrays of a session's probes and edits once, as parts, and caches them for its turns."""

import asyncio
from collections import OrderedDict
from dataclasses import replace

from rolltap._wire.channels import MIB
from rolltap._wire.shared_tensors import Kept
from rolltap._wire.tensors import Array
from rolltap.router.request import Request
from rolltap.router.sessions.part_codec import encode_part, load_part
from rolltap.router.shared_arrays import digests_in
from rolltap.router.store.base import Store
from rolltap.v1.session_store_pb2 import StoredText

CACHE_BYTES, CACHE_ARRAYS = 256 * MIB, 4096


def array_parts(arrays: Kept) -> dict[str, bytes]:
    return {_part_name(digest): encode_part({"values": array}, StoredText()) for digest, array in arrays.items()}


class StoredArrays:
    """Sessions with equal arrays share one copy in memory."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._cached: OrderedDict[bytes, Array] = OrderedDict()  # by digest, least recently used first
        self._nbytes = 0
        self._loading = asyncio.Lock()  # so that many turns that miss one array read it once

    async def supply(self, session_id: str, request: Request) -> Request:
        """Adds the arrays that a turn's request names and lacks, which are those of the session's settings."""
        if not (lacking := digests_in(request.outputs.readouts, request.edits) - request.arrays.keys()):
            return request
        found = {digest: await self._get(session_id, digest) for digest in lacking}
        return replace(request, arrays={**request.arrays, **found})

    async def _get(self, session_id: str, digest: bytes) -> Array:
        if digest not in self._cached:
            async with self._loading:
                if digest not in self._cached:
                    arrays, _ = await load_part(self._store, session_id, _part_name(digest))
                    self._add(digest, arrays["values"])
        self._cached.move_to_end(digest)
        return self._cached[digest]

    def _add(self, digest: bytes, array: Array) -> None:
        self._cached[digest] = array
        self._nbytes += array.nbytes
        while self._nbytes > CACHE_BYTES or len(self._cached) > CACHE_ARRAYS:
            self._nbytes -= self._cached.popitem(last=False)[1].nbytes


def _part_name(digest: bytes) -> str:
    return f"array-{digest.hex()}"
