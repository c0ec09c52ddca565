"""Checks that a worker's chunks hold the arrays that were asked for. It reads only shapes and the masks' sizes."""

import math
from collections.abc import Iterable, Mapping

from rolltap._wire.chunks import LENGTH, STOP, Chunk
from rolltap._wire.codec.packed import Layout
from rolltap._wire.output_arrays import Axis, output_schema
from rolltap._wire.tensors import Shape
from rolltap.router.request import Prompt, Request
from rolltap.serving.monitoring.outcomes import FINISHED
from rolltap.v1.worker_pb2 import DescribeResponse

_COMPLETE = (STOP, LENGTH)


class BadReply(Exception):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


class ReplyShapes:
    """A request's schema, as each array's name and row shape, grouped by axis. The rollouts of one job share it."""

    def __init__(self, request: Request, worker: DescribeResponse) -> None:
        schema = output_schema(request.outputs, worker)
        self.names = schema.keys()
        self.per_token, self.per_survivor, self.per_pass = (
            [(name, row) for name, (kind, row) in schema.items() if kind.axis is axis]
            for axis in (Axis.OUTPUT, Axis.SURVIVOR, Axis.PASS)
        )
        # The last shapes that passed the check. They are kept only if they would pass in any chunk of the job, so that
        # the next chunk with the same shapes needs no check.
        self.sound: Mapping[str, Shape] | None = None


class ReplyCheck:
    """Checks the chunks of one attempt at one rollout, in order."""

    __slots__ = ("_expected", "_passes_due", "_scored", "next_pass")

    def __init__(self, request: Request, prompt: Prompt, shapes: ReplyShapes) -> None:
        self._expected = shapes
        self._scored = None if prompt.scored is None else len(prompt.scored)
        self.next_pass = request.outputs.routed_experts_start
        # How many rows of forward passes must have come by the next token. They may come in earlier chunks.
        self._passes_due = len(prompt.token_ids) - request.outputs.routed_experts_start

    def check(self, chunk: Chunk, earlier_tokens: int) -> None:
        """`earlier_tokens` counts the tokens of the attempt's earlier chunks."""
        reason = chunk.finish_reason
        if reason and reason not in FINISHED:
            raise BadReply("finish_reason", f"has the unknown value {reason}")
        shapes = chunk.shapes
        if shapes and shapes is not self._expected.sound:
            self._check_arrays(chunk, shapes)
        if reason in _COMPLETE and (tokens := earlier_tokens + chunk.token_count) != (self._scored or tokens or 1):
            raise BadReply("token_ids", f"has {tokens} tokens at the end")

    def passes_alike(self, layout: Layout) -> bool:
        """Whether any chunk with this layout would pass, so that it needs no check."""
        return layout.shapes is self._expected.sound and layout.token_count > 0

    def _check_arrays(self, chunk: Chunk, shapes: Mapping[str, Shape]) -> None:
        expected = self._expected
        if shapes.keys() != expected.names:
            name = min(shapes.keys() ^ expected.names)
            raise BadReply(name, "was not asked for" if name in shapes else "is missing")
        tokens = math.prod(shapes["token_ids"])
        _check_rows(shapes, expected.per_token, tokens)
        if expected.per_survivor:
            sizes = chunk.arrays["mask_sizes"]
            if sizes.min(initial=1) < 1:
                raise BadReply("mask_sizes", "has a token with no survivors")
            _check_rows(shapes, expected.per_survivor, int(sizes.sum()))
        if expected.per_pass:
            sent = shapes[expected.per_pass[0][0]]
            passes = self._passes_due + tokens - 1 if tokens else min(sent[0] if sent else 0, self._passes_due)
            _check_rows(shapes, expected.per_pass, passes)
            self._passes_due += tokens - passes
            self.next_pass += passes
        if not expected.per_survivor and not expected.per_pass:
            expected.sound = shapes


def _check_rows(shapes: Mapping[str, Shape], row_shapes: Iterable[tuple[str, Shape]], rows: int) -> None:
    for name, row in row_shapes:
        if shapes[name] != (rows, *row):
            raise BadReply(name, f"has the shape {list(shapes[name])}, not {[rows, *row]}")
