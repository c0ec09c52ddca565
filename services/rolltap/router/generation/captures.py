"""Follows each captured rollout from its end until its activations are stored, and recomputes them if need be.

A rollout is in the spool for all that time, so another router carries on if this one dies.
"""

import asyncio
import copy
import logging
import time
from collections import OrderedDict
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any

from rolltap._wire import hooks
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.errors import CODES, RolltapError
from rolltap._wire.shared_tensors import Kept
from rolltap._wire.stamps import span_stamp
from rolltap._wire.tensors import from_tensor
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import Job
from rolltap.router.fleet.placement import Placement
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.record_spool import Entry, LeftCaptures, RecordSpool
from rolltap.router.generation.rescoring import Rescorer
from rolltap.router.request import Lineage, Prompt, Request
from rolltap.router.shared_arrays import as_record_field, digests_in, take_arrays
from rolltap.serving.process.supervisor import stops_service
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.spool_store_pb2 import SpooledCapture
from rolltap.v1.telemetry_pb2 import RequestRecord, SharedRows

log = logging.getLogger(__name__)

# How long a stopping router waits for recomputations, and then for workers to say that they have stored their rows.
_CLOSING_SECONDS, _CONFIRMING_SECONDS = 8, 2
# How long a dead router's captures wait for a worker that captures, which may be restarting too.
_STARTING_SECONDS = 600
_MIXED = "the weights changed while it was sampled"
_MAX_REMEMBERED = 65_536


class Captures:
    def __init__(self, spool: RecordSpool, placement: Placement, config: RouterConfig) -> None:
        self.spool = spool
        self.rescorer = Rescorer(placement, config)
        self.tasks = Tasks(stops_service("a task that recomputes activations"))
        self.backlog: set[asyncio.Task[None]] = set()  # the recomputations that a rollout's record waits for
        # Request ids of recent session turns that allowed recomputation and whose activation rows have been made.
        self.settled: OrderedDict[str, None] = OrderedDict()
        self._placement = placement
        self._model_name = config.model_name

    def adopt(self, left: LeftCaptures) -> None:
        """Carries on with the captures that a dead router left."""
        self.tasks.start(self._carry_on(left))

    def add_to_backlog(self, recomputation: Coroutine[Any, Any, None]) -> None:
        task = self.tasks.start(recomputation)
        self.backlog.add(task)
        task.add_done_callback(self.backlog.remove)

    async def finish_backlog(self, seconds: float) -> None:
        if self.backlog:
            await asyncio.wait(self.backlog, timeout=seconds)

    async def close(self) -> None:
        await self.finish_backlog(_CLOSING_SECONDS)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRMING_SECONDS):
                while workers := [worker for worker in self._placement.workers if worker.unstored]:
                    for worker in workers:
                        worker.check_now.set()
                    await asyncio.sleep(0.02)
        for worker in self._placement.workers:
            worker.unstored.clear()  # they stay in the spool
        await self.tasks.close()

    async def _carry_on(self, left: LeftCaptures) -> None:
        by_request: dict[str, LeftCaptures] = {}
        for entry, stored in left:
            by_request.setdefault(stored.record.request_id, []).append((entry, stored))
        give_up = time.monotonic() + _STARTING_SECONDS
        while not any(worker.captures for worker in self._placement.workers) and time.monotonic() < give_up:
            await asyncio.sleep(0.2)
        for found in by_request.values():
            latest = max((stored for _, stored in found), key=lambda stored: (len(stored.scorers), stored.listed))
            rollout = CapturedRollout(self, latest, Request(), None, [entry for entry, _ in found])
            self.add_to_backlog(rollout.carry_on(self._model_name or self._placement.model.name))


class CapturedRollout:
    """One finished rollout whose activations may not be stored yet. `worker` ran its last attempt.

    The edits are those of `request`, whose arrays its rollouts share. A record from the spool has its own.
    """

    def __init__(
        self, captures: Captures, stored: SpooledCapture, request: Request, worker: Worker | None, entries: list[Entry]
    ) -> None:
        self._captures = captures
        self._spool = captures.spool
        self._stored = stored
        self._edits = [*map(copy.deepcopy, request.edits)]  # a part of the caller's message would keep all of it
        self._arrays: Kept = {digest: request.arrays[digest] for digest in digests_in((), self._edits)}
        self.request_id = stored.record.request_id
        self._worker = worker
        self._entries = entries
        self._record_entries: list[Entry] = []
        self._spooled_attempts = len(stored.scorers)

    def begin(self, sibling_rows: SharedRows | None, *, all_live: bool) -> list[Entry]:
        """Sends the record, or first has the rows recomputed. Returns the entries that the rollout's reply waits for.

        `all_live` says whether each token was captured as it was sampled.
        """
        if not all_live and len(self._stored.record.weight_versions) > 1:
            self._send_without_rows(_MIXED)
        elif self._worker and self._worker.captures:
            self._list_rows(self._worker, sibling_rows)
        else:
            self._keep()
            self._captures.add_to_backlog(self._recompute())
        return [*self._record_entries, *self._entries]

    async def carry_on(self, model: str) -> None:
        """Takes over from a dead router, which cannot say whether the rows were stored."""
        if self._stored.record.model != model:
            self._give_up(f"this router serves {model!r}")
            return
        # That router may have started another attempt. Its number must not be used again: rows from two passes need not
        # be equal, and a read refuses an attempt whose copies differ.
        self._stored.scorers.append("")
        await self._recompute()

    def rows_stored(self) -> None:
        """Takes the rollout out of the spool, once its latest record is safe."""
        if all(entry.safe for entry in self._record_entries):
            for entry in self._entries:
                self._spool.finish(entry)
        else:
            self._captures.tasks.start(self._finish_later())

    def rows_lost(self) -> None:
        """Recomputes the rows of a worker that died. Rows that it did store take precedence."""
        self._captures.tasks.start(self._recompute())

    async def _recompute(self) -> None:
        record = self._stored.record
        try:
            if len(record.weight_versions) > 1:
                raise RolltapError(_MIXED)
            version = span_stamp(record.weight_versions[0])
            scorer = await self._captures.rescorer.score(await self._job(), self, version, self._worker)
        except RolltapError as failure:
            self._give_up(_for_log(failure))
        except asyncio.CancelledError:
            if not self._stored.listed:  # the rollout stays in the spool, and the next router adds its rows
                self._send_without_rows("the router stopped before it was scored")
            raise
        else:
            self._list_rows(scorer, None)

    async def before_attempt(self) -> None:
        """Spools the attempts so far, so that at most one is unknown to a router that takes over."""
        if len(self._stored.scorers) > self._spooled_attempts:
            self._keep()
        await self._spool.until_tried(self._entries[-1])

    def begin_attempt(self, worker: Worker) -> int:
        self._stored.scorers.append(worker.url)
        return len(self._stored.record.attempt_ends) + len(self._stored.scorers)

    async def _job(self) -> Job:
        stored, record = self._stored, self._stored.record
        token_ids, length = from_tensor(record.token_ids), record.prompt_length
        scored = token_ids[length : max(length, hooks.window(stored.capture, length).stop) + 1]
        prompt = Prompt(token_ids[:length], scored, Lineage(record.session_id, capture_start=stored.capture_start))
        edits, arrays = self._edits, self._arrays
        if record.edits:  # it was read from the spool
            edits = [copy.deepcopy(edit) for edit in record.edits]  # the record keeps its arrays
            arrays = await take_arrays((), edits)
        request = Request(
            capture=stored.capture, edits=edits, arrays=arrays, origin=record.origin, adapter=record.adapter
        ).rescoring
        context = dict(stored.trace_context)
        return Job(request, prompt, (), record.request_time, recomputed_end=len(token_ids), trace_context=context)

    def _list_rows(self, worker: Worker, sibling_rows: SharedRows | None) -> None:
        """Sends the record with the activations that `worker` has made, and waits for that worker to store them."""
        stored, record = self._stored, RequestRecord(series=self._stored.series)
        for series in record.series:
            series.shared.extend(filter(None, [sibling_rows]))
        record.MergeFrom(stored.record)
        record.workers.extend(stored.scorers)
        record.attempt_ends.extend([record.token_ids.shape[0]] * len(stored.scorers))
        stored.listed, self._worker = True, worker
        self._record_entries.append(self._spool.send_record(record, self._encoded_edits()))
        self._keep()
        worker.expect_rows(self)
        if record.session_id and stored.capture.allow_recompute:
            remember(self._captures.settled, self.request_id)

    def _give_up(self, why: str) -> None:
        if self._stored.listed:
            problem = "%s may lack activations that its worker had not stored: %s"
            log.warning(problem, self.request_id, why, extra={"request_id": self.request_id})
        else:
            self._send_without_rows(why)
        self.rows_stored()

    async def _finish_later(self) -> None:
        await self._spool.until_safe(self._record_entries)
        self.rows_stored()

    def _send_without_rows(self, why: str) -> None:
        """Sends the record with no activation hooks, so that a read of them fails at once and does not wait.

        It lists no attempt to recompute them, so any record that does takes precedence.
        """
        log.warning("%s has no activations: %s", self.request_id, why, extra={"request_id": self.request_id})
        self._captures.settled.pop(self.request_id, None)
        self._record_entries.append(self._spool.send_record(self._stored.record, self._encoded_edits()))

    def _keep(self) -> None:
        self._spooled_attempts = len(self._stored.scorers)
        self._entries.append(self._spool.keep(self._stored, self._encoded_edits()))

    def _encoded_edits(self) -> Encoded:
        return as_record_field(self._edits, self._arrays)


def remember(latest: OrderedDict[str, None], request_id: str) -> None:
    latest[request_id] = None
    if len(latest) > _MAX_REMEMBERED:
        latest.popitem(last=False)


def _for_log(failure: RolltapError) -> str:
    """Describes a failure for the log. A worker's message may quote the prompt, so only its reason is given."""
    return f"the scoring failed with {failure.reason}" if failure.reason in CODES else str(failure)
