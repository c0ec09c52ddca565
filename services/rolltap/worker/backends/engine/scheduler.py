"""Chooses which sequences are in the engine. The engine chooses which of them each pass runs."""

import math
import time
from bisect import insort

from rolltap._wire.errors import RolltapError, error
from rolltap._wire.shared_tensors import SharedArray
from rolltap.worker.backends.engine.array_files import ArrayFiles, arrays_of
from rolltap.worker.backends.engine.channel import Channel
from rolltap.worker.backends.engine.interface import Engine
from rolltap.worker.backends.engine.messages import Greeting
from rolltap.worker.backends.engine.runs import LiveRun, copied_sites, make_run, probed_site_count
from rolltap.worker.backends.shared.queues import RANK, Gate, SequenceQueues, discard
from rolltap.worker.backends.shared.sequences import DecodeSequence


class EngineScheduler(SequenceQueues):
    """To hold a sequence back, it stops the sequence's run. A later run finds the keys and values in the prefix cache.

    Whatever the engine still computes for a stopped run is ignored, so a sequence stands still at once.
    """

    def __init__(
        self, engine: Engine, channel: Channel, files: ArrayFiles, greeting: Greeting, max_running: int
    ) -> None:
        super().__init__()
        self.runs: dict[str, LiveRun] = {}
        self.heard = 0.0  # when the engine last gave a result, or got work after it had none
        self.files = files
        self.refused: list[tuple[DecodeSequence, RolltapError]] = []  # for the loop to fail after `plan`
        self._engine = engine
        self._channel = channel
        self._greeting = greeting
        self._run_of: dict[DecodeSequence, LiveRun] = {}
        self._stopped: list[str] = []
        # The engine queues the second half, so that a seat is not empty while the worker hears that it is free.
        self._free_seats = 2 * max_running
        # Half of the buffer is kept for runs that have been stopped and are still in a pass.
        fits_any_pass = greeting.capture_rows >= 2 * len(greeting.sites) * greeting.max_pass_tokens
        self._free_rows = self._all_rows = math.inf if fits_any_pass else greeting.capture_rows // 2

    @property
    def cache_usage(self) -> float:
        return self._engine.kv_cache_usage()

    def remove(self, sequence: DecodeSequence, *, keep_cached: bool = True) -> None:
        if not (live := self._run_of.pop(sequence, None)):
            discard(self.waiting, sequence)
            return
        discard(self.running, sequence)
        del self.runs[live.run.id]
        self._free_seats += len(live.rollouts)
        self._free_rows += live.reserved_rows
        self.files.release(live.arrays)
        if not live.over:
            self._stopped.append(live.run.id)

    def flush_cache(self) -> None:
        for sequence in list(self.running):
            self.requeue(sequence)
        self.send_stops()
        self._channel.drop_results()
        self._engine.clear_cache()

    def prefilled(self, live: LiveRun) -> None:
        """From here on, the run copies at most one position in a pass."""
        if not live.reserved_rows:
            return
        rows = min(live.reserved_rows, len(copied_sites(live.sequence)) + probed_site_count(live.sequence))
        self._free_rows += live.reserved_rows - rows
        live.reserved_rows = rows

    def plan(self, gate: Gate | None) -> None:
        """Stops the runs that may not advance, and starts those that may. Without a gate, none may."""
        if gate is None or gate.hold_capture or gate.owner is not None:
            for sequence in [each for each in self.running if gate is None or not gate.lets_advance(each)]:
                self.requeue(sequence)
        self.send_stops()
        if gate and self.waiting:
            self._admit(gate)

    def _admit(self, gate: Gate) -> None:
        if not self.runs:
            self.heard = time.monotonic()
        started, index, is_full = [], 0, False
        while self._free_seats > 0 and index < len(self.waiting) and self.waiting[index].rank[0] < gate.arrived_before:
            sequence = self.waiting[index]
            index += 1
            if not gate.lets_advance(sequence) or sequence.request.owner in self.held_owners:
                continue
            request, end, rows = sequence.request, sequence.length, 0
            arrays: frozenset[SharedArray] = frozenset()
            if sequence.cursor or request.probes or request.edits:
                if not is_full:  # later sequences of this kind wait too, or a large one might never fit
                    (end, rows), arrays = self._row_needs(sequence), arrays_of(request.edits, request.probes)
                if is_full := is_full or rows > self._free_rows or not self.files.fit(arrays):
                    continue
                if not self._hold(sequence, arrays):
                    continue
            index -= 1
            insort(self.running, self.waiting.pop(index), key=RANK)
            live = make_run(sequence, end, rows, self._greeting.caches_experts, arrays, self.files)
            self.runs[live.run.id] = self._run_of[sequence] = live
            self._free_seats -= len(live.rollouts)
            self._free_rows -= rows
            started.append(live.run)
        if started:
            self._channel.wanted = True
            self._engine.start(started)

    def _hold(self, sequence: DecodeSequence, arrays: frozenset[SharedArray]) -> bool:
        try:
            self.files.hold(arrays)
        except OSError as failure:
            problem = f"the worker cannot write the arrays of probes and edits under TMPDIR: {failure.strerror}"
            self.refused.append((sequence, error("INTERNAL", problem)))
            return False
        return True

    def _row_needs(self, sequence: DecodeSequence) -> tuple[int, int]:
        """Returns where the sequence's next run ends, and the most rows that it copies in one pass.

        A prompt whose rows could overflow the buffer is cut into several runs, since the worker cannot cut a pass.
        """
        cursor, length = sequence.cursor, sequence.length
        start, stop = (cursor.position, min(cursor.end, length)) if cursor else (length, length)
        sites, once = len(copied_sites(sequence)), probed_site_count(sequence)
        if once and sequence.request.scored is not None:  # its probes read many positions in a pass
            start, stop, sites, once = min(start, sequence.next_logits), length, sites + once, 0
        tokens = min(max(stop - start, 1), self._greeting.max_pass_tokens)
        if not sites or 2 * (sites * tokens + once) <= self._all_rows:
            return length, sites * tokens + once
        tokens = max((int(self._all_rows) // 2 - once) // sites, 1)
        return min(start + tokens, length), sites * tokens + once

    def send_stops(self) -> None:
        if self._stopped:
            stopped, self._stopped = self._stopped, []
            self._engine.stop(stopped)
