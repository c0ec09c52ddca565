"""Checks that a worker's chunks hold what was asked for, from the arrays' shapes and the masks' sizes."""

from collections.abc import Iterable, Mapping

from rolltap._wire.chunks import ARRAYS, LENGTH, STOP, Axis, Chunk
from rolltap._wire.tensors import Array
from rolltap.router.request import Prompt, Request
from rolltap.serving.outcomes import FINISHED
from rolltap.serving.validation import row_shapes
from rolltap.v1.worker_pb2 import DescribeResponse

_COMPLETE = (STOP, LENGTH)


class BadReply(Exception):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class ReplyShapes:
    """The arrays that answer a request, with the shape of a row of each, by what they have a row for."""

    def __init__(self, request: Request, worker: DescribeResponse) -> None:
        rows = row_shapes(request.outputs, worker)
        self.names = rows.keys()
        self.per_token, self.per_survivor, self.per_pass = (
            [(name, row) for name, row in rows.items() if ARRAYS[name].axis is axis]
            for axis in (Axis.OUTPUT, Axis.SURVIVOR, Axis.PASS)
        )


class ReplyCheck:
    """Follows one rollout."""

    def __init__(self, request: Request, prompt: Prompt, shapes: ReplyShapes) -> None:
        self._shapes = shapes
        self._scored = None if prompt.scored is None else len(prompt.scored)
        self._tokens = 0
        self.next_pass = request.outputs.routed_experts_start
        # Passes that are due with the next token. They may come ahead of it.
        self._passes_due = len(prompt.token_ids) - request.outputs.routed_experts_start

    def check(self, chunk: Chunk) -> None:
        reason = chunk.finish_reason
        if reason and reason not in FINISHED:
            raise BadReply("finish_reason", f"has the unknown value {reason}")
        if chunk.arrays:
            self._check_arrays(chunk.arrays)
        if reason in _COMPLETE and self._tokens != (self._scored or self._tokens or 1):
            raise BadReply("token_ids", f"has {self._tokens} tokens at the end")

    def _check_arrays(self, arrays: Mapping[str, Array]) -> None:
        shapes = self._shapes
        if arrays.keys() != shapes.names:
            name = min(arrays.keys() ^ shapes.names)
            raise BadReply(name, "was not asked for" if name in arrays else "is missing")
        tokens = arrays["token_ids"].size
        _check_rows(arrays, shapes.per_token, tokens)
        if shapes.per_survivor:
            if arrays["mask_sizes"].min(initial=1) < 1:
                raise BadReply("mask_sizes", "has a token with no survivors")
            _check_rows(arrays, shapes.per_survivor, int(arrays["mask_sizes"].sum()))
        if shapes.per_pass:
            sent = arrays[shapes.per_pass[0][0]].shape
            passes = self._passes_due + tokens - 1 if tokens else min(sent[0] if sent else 0, self._passes_due)
            _check_rows(arrays, shapes.per_pass, passes)
            self._passes_due += tokens - passes
            self.next_pass += passes
        self._tokens += tokens


def _check_rows(arrays: Mapping[str, Array], row_shapes: Iterable[tuple[str, tuple[int, ...]]], rows: int) -> None:
    for name, row in row_shapes:
        if arrays[name].shape != (rows,) + row:  # noqa: RUF005 (unpacking would build a list first)
            raise BadReply(name, f"has the shape {list(arrays[name].shape)}, not {[rows, *row]}")
