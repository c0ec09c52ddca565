"""Checks that a worker's chunks hold what was asked for, from the arrays' shapes and the masks' sizes."""

from rolltap._wire.chunks import ARRAYS, LENGTH, STOP, Axis, Chunk
from rolltap.router.request import Prompt, Request
from rolltap.serving.outcomes import FINISHED
from rolltap.serving.validation import row_shapes
from rolltap.v1.worker_pb2 import DescribeResponse


class BadReply(Exception):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class ReplyCheck:
    """Follows one rollout."""

    def __init__(self, request: Request, prompt: Prompt, worker: DescribeResponse) -> None:
        self._row_shapes = row_shapes(request.outputs, worker)
        self._scored = None if prompt.scored is None else len(prompt.scored)
        self._tokens = 0
        self.next_pass = request.outputs.routed_experts_start
        # Passes that are due with the next token. They may come ahead of it.
        self._passes_due = len(prompt.token_ids) - request.outputs.routed_experts_start

    def check(self, chunk: Chunk) -> None:
        if chunk.finish_reason and chunk.finish_reason not in FINISHED:
            raise BadReply("finish_reason", f"has the unknown value {chunk.finish_reason}")
        if chunk.arrays:
            self._check_arrays(chunk)
        if chunk.finish_reason in (STOP, LENGTH) and self._tokens != (self._scored or self._tokens or 1):
            raise BadReply("token_ids", f"has {self._tokens} tokens at the end")

    def _check_arrays(self, chunk: Chunk) -> None:
        arrays = chunk.arrays
        if arrays.keys() != self._row_shapes.keys():
            name = min(arrays.keys() ^ self._row_shapes.keys())
            raise BadReply(name, "was not asked for" if name in arrays else "is missing")
        tokens = arrays["token_ids"].size
        passes = self._passes_due + tokens - 1 if tokens else None
        for name, row_shape in self._row_shapes.items():
            axis, shape = ARRAYS[name].axis, arrays[name].shape
            if axis is Axis.OUTPUT:
                rows = tokens
            elif axis is Axis.SURVIVOR:
                if arrays["mask_sizes"].min(initial=1) < 1:
                    raise BadReply("mask_sizes", "has a token with no survivors")
                rows = int(arrays["mask_sizes"].sum())
            else:
                rows = passes = min(shape[0] if shape else 0, self._passes_due) if passes is None else passes
            if shape != (rows, *row_shape):
                raise BadReply(name, f"has the shape {list(shape)}, not {[rows, *row_shape]}")
        self._tokens += tokens
        self._passes_due += tokens - (passes or 0)
        self.next_pass += passes or 0
