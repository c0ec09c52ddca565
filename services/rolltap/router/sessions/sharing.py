"""Which of a turn's activation rows its earlier turns have stored already."""

from collections.abc import Container
from dataclasses import replace

from rolltap._wire import hooks
from rolltap.router.request import Lineage
from rolltap.router.sessions.tree import Turn
from rolltap.v1.generation_pb2 import Capture
from rolltap.v1.telemetry_pb2 import SharedRows


def share_rows(
    lineage: Lineage, parent: Turn, capture: Capture, prompt_length: int, settled: Container[str]
) -> Lineage:
    """`settled` has the turns that are known to have rows, of those that allowed recomputation."""
    earlier, window, had = parent.exchange.stored.capture, hooks.window(capture, prompt_length), _window(parent)
    # Attention keys begin where the window does, so rows from a window with another start have another shape.
    if not _covers(earlier, capture) or had.start != window.start or not had:
        return lineage
    holders = (parent.stored.request_id, parent.exchange.first_request_id)
    if earlier.allow_recompute and not all(holder in settled for holder in holders):
        return lineage
    return replace(lineage, capture_start=had.stop, stored_rows=_stored_rows(parent, min(had.stop, window.stop)))


def _window(turn: Turn) -> range:
    """The positions in a turn's series. Its last token has no row, since no pass consumed it."""
    window = hooks.window(turn.exchange.stored.capture, turn.exchange.end)
    return range(window.start, min(window.stop, turn.end - 1))


def _covers(earlier: Capture, wanted: Capture) -> bool:
    has_layers = not earlier.layers or (bool(wanted.layers) and {*wanted.layers} <= {*earlier.layers})
    return has_layers and {*wanted.hooks} <= {*earlier.hooks} and wanted.dtype == earlier.dtype


def _stored_rows(parent: Turn, end: int) -> list[SharedRows]:
    """Which request holds each of the parent's rows before `end`."""
    rows = []
    for turn in parent.lineage():
        exchange = turn.exchange
        first = max(_window(turn).start, exchange.stored.capture_start)
        for request_id, start in (
            (turn.stored.request_id, max(first, exchange.end)),
            (exchange.first_request_id, first),
        ):
            if start < end:
                rows.append(SharedRows(request_id=request_id, start=start, end=end))
                end = start
        if not exchange.stored.capture_start:
            break
    return rows[::-1]
