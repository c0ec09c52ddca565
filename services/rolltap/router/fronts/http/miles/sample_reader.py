"""Reads a session's samples for one file, without holding their wide arrays.

The file's header needs every shape, and each tensor must be contiguous. So one pass reads the narrow arrays and the
shapes. If the wide arrays are too large to keep, each is read from the store again while it is sent.
"""

from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import dataclass, field

from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError
from rolltap._wire.tensors import Array
from rolltap.router.sessions.samples import reading_bytes, samples
from rolltap.router.sessions.sessions import Sessions
from rolltap.router.sessions.tree import Tree, TurnNode
from rolltap.serving.process.call_memory import call_account
from rolltap.v1.session_pb2 import SampleInfo

# The limit on the arrays' total size. Every branch repeats the rows that it shares with other branches.
MAX_ARRAY_BYTES = 4 << 30
KEPT_BYTES = 64 * MIB
WIDE = ("routed_experts", "indexer_topk", "top_token_ids", "top_logprobs")
# A narrow array is in memory as pieces, joined, and in Miles's wider dtype.
_NARROW_COPIES = 4


@dataclass
class Sample:
    info: SampleInfo
    leaf: TurnNode
    # Each array's pieces. A wide array's first piece has no rows, and gives its dtype and row shape.
    arrays: dict[str, list[Array]] = field(default_factory=dict)


class SampleReader:
    def __init__(self, sessions: Sessions, tree: Tree, max_length: int | None, wanted: Collection[str]) -> None:
        self._sessions = sessions
        self._tree = tree
        self._max_length = max_length
        self._wanted = set(wanted)
        self._keeps_wide = True

    async def read(self) -> list[Sample]:
        account, found, size = call_account.get(), list[Sample](), 0
        await account.reserve(reading_bytes(self._tree))
        leaves = iter(self._tree.leaves(include_retried=False))
        async with aclosing(self._sessions.samples(self._tree, max_length=self._max_length)) as pieces:
            async for piece in pieces:
                if isinstance(piece, SampleInfo):
                    found.append(Sample(piece, next(leaves)))
                    continue
                for name in self._wanted & piece.keys():
                    array = piece[name]
                    size += array.nbytes
                    self._keeps_wide &= size <= KEPT_BYTES
                    own = found[-1].arrays.setdefault(name, [array[:0].copy()])
                    if name not in WIDE or self._keeps_wide:
                        own.append(array.copy())  # a view would keep the whole stored part
                        account.charge(array.nbytes * (1 if name in WIDE else _NARROW_COPIES))
                if size > MAX_ARRAY_BYTES:
                    problem = (
                        f"the samples take over {MAX_ARRAY_BYTES} bytes: lower max_seq_len, or read them over gRPC"
                    )
                    raise RolltapError(problem, reason="TOO_LARGE")
        return found

    async def rows(self, sample: Sample, name: str, rows: range) -> AsyncGenerator[Array, None]:
        """Yields these rows of a wide array, in pieces."""
        start = 0
        async with aclosing(self._pieces(sample, name)) as pieces:
            async for piece in pieces:
                yield piece[max(rows.start - start, 0) : max(rows.stop - start, 0)]
                start += len(piece)

    async def _pieces(self, sample: Sample, name: str) -> AsyncGenerator[Array, None]:
        if self._keeps_wide:
            for array in sample.arrays[name]:
                yield array
            return
        store = self._sessions.trees.store
        async with aclosing(samples(store, self._tree, [sample.leaf], (), self._max_length)) as pieces:
            async for piece in pieces:
                if isinstance(piece, dict) and name in piece:
                    yield piece[name]
