"""Works out which rows of a forward pass to store under which request, and hands them to the telemetry sender.

A backend opens a `Cursor` for each sequence that captures. For each pass it asks for the `takes`, copies those rows
out of the model in its own way, and gives them to `add`. It calls `send_due` after every step.
"""

import time
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from rolltap._wire.gather import Gatherer, HostCopy, Stream, Take
from rolltap._wire.sender import Sender
from rolltap.worker.capture.options import CaptureOptions


@dataclass(eq=False, slots=True)
class Cursor:
    """How far the capture of one sequence has come."""

    stream: Stream
    position: int  # the next position to capture; it never goes back
    end: int  # the end of the capture's window

    @property
    def done(self) -> bool:
        return self.position == self.end


class CaptureRecorder:
    """One thread makes every call, except that any thread may read `unstored_seconds`."""

    def __init__(self, model_name: str, sender: Sender, max_bytes: int) -> None:
        self._model_name = model_name
        self._sender = sender
        self._gatherer = Gatherer(sender, max_bytes)

    @property
    def full(self) -> bool:
        """While this is true, a backend must not advance any sequence that has a cursor."""
        return self._sender.full

    @property
    def unstored_seconds(self) -> float:
        """The age of the oldest row that the telemetry service has not acknowledged, or 0 if there is none."""
        # A row reaches the sender before it leaves the gatherer, so reading the gatherer first misses no row.
        times = [since for since in (self._gatherer.oldest, self._sender.oldest_unacknowledged) if since is not None]
        return time.monotonic() - min(times) if times else 0.0

    def open(self, options: CaptureOptions, request_id: str, start: int) -> Cursor | None:
        """Starts to capture a sequence from position `start`. Returns None if the window has no such position."""
        position = max(start, options.window.start)
        if position >= options.window.stop:
            return None
        stream = Stream(
            model=self._model_name,
            request_id=request_id,
            request_time=options.request_time,
            sites=options.sites,
            dtype=options.dtype,
            attempt=options.attempt,
            key_start=options.window.start,
            recomputed_end=options.recomputed_end,
            origin=options.origin,
            adapter=options.adapter,
        )
        return Cursor(stream, position, options.window.stop)

    def add(self, taken: Mapping[Cursor, Take], rows: HostCopy) -> None:
        """Adds the rows of a pass, and moves their cursors on. A cursor that reaches its end is closed."""
        self._gatherer.add(rows)
        for cursor, take in taken.items():
            cursor.position += len(take.columns)
            if cursor.done:
                self.close(cursor)

    def close(self, cursor: Cursor) -> None:
        """Sends the sequence's remaining rows, without waiting for more to gather."""
        self._gatherer.send(cursor.stream)

    def set_weight_versions(self, versions: Mapping[str, str]) -> None:
        """Sets the versions that mark the rows of later passes, by adapter. The key "" is for the base weights."""
        self._gatherer.set_weight_versions(versions)

    def send_due(self) -> None:
        self._gatherer.send_due()


def takes(ranges: Iterable[tuple[Cursor | None, int, int]]) -> dict[Cursor, Take]:
    """Chooses the rows to copy out of a pass that packs its sequences one after another.

    `ranges` has, for each sequence in the pass, its cursor if it captures, and the positions [start, end) that the
    pass consumes. Positions before a cursor are left out, so those that a preemption repeats are stored only once.
    A backend must not skip a cursor's position, as a hit in the prefix cache would.
    """
    found, offset = {}, 0
    for cursor, first, last in ranges:
        if cursor and (start := cursor.position) < (end := min(last, cursor.end)):
            shift, keys = offset - first, range(cursor.stream.key_start, end)
            found[cursor] = Take(cursor.stream, 0, range(start + shift, end + shift), start, keys, first)
        offset += last - first
    return found
