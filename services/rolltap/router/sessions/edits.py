"""Which edits a turn runs with, and whether the rows of earlier turns are still valid under them."""

from dataclasses import replace

from rolltap._wire import edits, hooks
from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import wants_pass_arrays
from rolltap.router.request import Request
from rolltap.router.sessions.tree import TurnNode
from rolltap.v1.generation_pb2 import Edit


def with_fixed_windows(request: Request, parent: TurnNode | None, prompt_length: int) -> Request:
    """Makes the windows of the session's edits absolute, in a request that has no edits of its own.

    "prompt" and "output" divide at the end of the first prompt on the turn's path. Every turn then edits a position in
    the same way, so turns share caches and stored rows, and one forward pass reproduces a whole sample.
    """
    first_prompt = parent.path()[0].exchange.end if parent else prompt_length
    fixed = []
    for edit in request.edits:
        if window := hooks.window(edit, first_prompt):
            fixed.append(copy := Edit.FromString(edit.SerializeToString()))
            copy.ClearField("tokens")
            copy.start = window.start
            if window.stop != hooks.NO_END:
                copy.end = window.stop
    return replace(request, edits=fixed)


def rows_digest(request: Request, prompt_length: int, token_count: int) -> bytes:
    """A digest of the request's edits of the rows behind the first `token_count` tokens. The last token has no row."""
    return edits.digest(request.edits, prompt_length, before=token_count - 1) if request.edits else b""


def keeps_rows_of(parent: TurnNode, request: Request, prompt_length: int) -> bool:
    """Whether the request edits the parent's positions as the parent did.

    If not, and it would reuse the parent's expert or indexer rows, it is refused: a sample has one row for a position.
    """
    same = rows_digest(request, prompt_length, parent.end) == parent.stored.edits_digest
    if not same and wants_pass_arrays(request.outputs):
        problem = f"the session keeps expert or indexer rows, so positions below {parent.end - 1} must be edited"
        raise invalid("edits", f"{problem} as in the turn before; set the edits when you create the session")
    return same
