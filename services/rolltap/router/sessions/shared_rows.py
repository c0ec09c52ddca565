"""Finds the activation rows that a turn can share with earlier turns, so that they are not captured again."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, pairwise, takewhile

from rolltap._wire import hooks
from rolltap.router.generation.recorder import Recorder
from rolltap.router.request import Lineage
from rolltap.router.sessions.tree import TurnNode
from rolltap.v1.generation_pb2 import Capture
from rolltap.v1.telemetry_pb2 import Link, SharedRows


async def share_rows(
    lineage: Lineage, parent: TurnNode, capture: Capture, prompt_length: int, recorder: Recorder
) -> Lineage:
    """Returns `lineage` with a `prefix` that points to the parent's stored rows.

    If those rows cannot be shared, `lineage` is returned unchanged, and the turn captures all of its positions.
    """
    earlier, window, had = parent.exchange.stored.capture, hooks.window(capture, prompt_length), _window(parent)
    # An attention row's keys begin at the window's start, so rows from a window with another start have another shape.
    if not _covers(earlier, capture) or had.start != window.start or not had:
        return lineage
    holders = (parent.stored.request_id, parent.exchange.first_request_id)
    if earlier.allow_recompute and not all(holder in recorder.captures.settled for holder in holders):
        return lineage
    if not await recorder.is_shareable(lineage.session_id, holders):
        return lineage
    end = min(had.stop, window.stop)
    if (latest := next(path := _holders(parent, end), None)) is None:
        return lineage
    links = [
        Link(request_id=request_id, start=start, previous_request_id=previous)
        for (request_id, start), (previous, _) in takewhile(
            lambda pair: pair[0][0] not in recorder.linked, pairwise(chain([latest], path))
        )
    ]
    prefix = SharedRows(request_id=latest[0], start=window.start, end=end)
    # The links are sent earliest first, because a link that has been sent implies that all earlier links were.
    return replace(lineage, capture_start=had.stop, prefix=prefix, links=links[::-1])


def _window(turn: TurnNode) -> range:
    """Returns the positions that have rows in a turn's series. Its last token has none: no pass consumed it."""
    window = hooks.window(turn.exchange.stored.capture, turn.exchange.end)
    return range(window.start, min(window.stop, turn.end - 1))


def _covers(earlier: Capture, wanted: Capture) -> bool:
    has_layers = not earlier.layers or (bool(wanted.layers) and {*wanted.layers} <= {*earlier.layers})
    return has_layers and {*wanted.hooks} <= {*earlier.hooks} and wanted.dtype == earlier.dtype


def _holders(parent: TurnNode, end: int) -> Iterator[tuple[str, int]]:
    """The requests that hold the parent's rows before `end`, latest first, each with its first position."""
    for turn in parent.lineage():
        exchange = turn.exchange
        first = max(_window(turn).start, exchange.stored.capture_start)
        # The first choice of an exchange holds the prompt's rows too.
        starts = {turn.stored.request_id: max(first, exchange.end), exchange.first_request_id: first}
        for request_id, start in starts.items():
            if start < end:
                yield request_id, start
                end = start
        if not exchange.stored.capture_start:
            break
