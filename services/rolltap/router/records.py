"""Tells the telemetry service what each captured rollout was, and which rows it should have."""

import asyncio
import logging
import time
from dataclasses import replace

import numpy as np

from rolltap._wire import hooks
from rolltap._wire.chunks import ABORT, ARRAYS, Axis, Chunk, join_arrays, weight_spans
from rolltap._wire.errors import RolltapError
from rolltap._wire.sender import Rows, Sender
from rolltap._wire.tensors import from_tensor, to_tensor
from rolltap.router.engines.base import Job, Receiver
from rolltap.router.fleet.placement import Need, Placement
from rolltap.router.fleet.worker import Worker
from rolltap.router.request import Request
from rolltap.router.tasks import Tasks
from rolltap.v1.telemetry_pb2 import RequestRecord, Series, SharedRows, WeightSpan

log = logging.getLogger(__name__)

# Arrays that are stored as series, under their own names.
_SERIES = ("top_token_ids", "top_logprobs", "routed_experts", "indexer_topk")


class Recorder:
    def __init__(self, sender: Sender, placement: Placement) -> None:
        self.sender = sender
        self.placement = placement
        self.tasks = Tasks()
        self._model = placement.model

    async def wait_for_room(self) -> None:
        while self.sender.full:
            await asyncio.sleep(0.05)

    def begin(self, job: Job, rollout: Receiver, worker: Worker) -> "Recording":
        lineage, length = job.prompt.lineage, len(job.prompt.token_ids)
        record = RequestRecord(
            request_id=rollout.request_id,
            model=self._model.name,
            request_time=job.request_time,
            prompt_length=length,
            sampling=job.request.sampling,
            sample_index=rollout.sample_index,
            workers=[worker.url],
            session_id=lineage.session_id,
            turn=lineage.turn,
        )
        if capture := job.request.capture:
            shared = list(lineage.stored_rows)
            if rollout is not (first := job.rollouts[0]):  # the worker stores the prompt's rows under this one alone
                shared.append(SharedRows(request_id=first.request_id, start=lineage.capture_start, end=length))
            sites = hooks.sites(capture, hooks.available(worker.description.capabilities.hooks))
            record.series.extend(hooks.series(sites, hooks.window(capture, length), hooks.NO_END))
            for series in record.series:
                series.shared.extend(shared)
        return Recording(self, job, record, worker)


class Recording:
    """Keeps one rollout's chunks until it ends, and then its record until its worker has stored its rows."""

    def __init__(self, recorder: Recorder, job: Job, record: RequestRecord, worker: Worker) -> None:
        self._recorder = recorder
        self._job = replace(job, rollouts=())
        self._record = record
        self._worker = worker
        self._chunks: list[Chunk] = []

    def move(self, worker: Worker, valid_end: int) -> None:
        """A new attempt captures every row again, since any of the last one's may be lost."""
        self._worker = worker
        self._record.workers.append(worker.url)
        self._record.attempt_ends.append(valid_end)
        for series in self._record.series:
            del series.shared[len(self._job.prompt.lineage.stored_rows) :]  # the pointer to a sibling's prompt

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk.copy())

    def send(self) -> None:
        """A rollout that was cut short is recorded as far as it got."""
        record, arrays = self._record, join_arrays(self._chunks)
        if not len(arrays.get("token_ids", ())):
            return
        token_ids = np.concatenate([arrays["prompt_token_ids"], arrays["token_ids"]])
        record.token_ids.CopyFrom(to_tensor(token_ids))
        record.logprobs.CopyFrom(to_tensor(arrays["logprobs"]))
        record.finish_reason = self._chunks[-1].finish_reason or ABORT
        record.weight_versions.extend(WeightSpan(**span._asdict()) for span in weight_spans(self._chunks))
        for series in record.series:
            series.end = min(series.end, len(token_ids) - 1)
        # Candidates belong to the output tokens, and replay rows to the passes, so each ends where its axis does.
        ends = {Axis.OUTPUT: len(token_ids), Axis.PASS: len(token_ids) - 1}
        for name in _SERIES:
            if name in arrays:
                end = ends[ARRAYS[name].axis]
                start = end - len(arrays[name])
                record.series.append(Series(hook=name, start=start, end=end))
                attempt = len(record.attempt_ends)
                rows = Rows(
                    record.model, record.request_id, attempt, record.request_time, start, {(name, None): [arrays[name]]}
                )
                self._recorder.sender.send_rows(rows)
        self._chunks = []
        self._send_record()

    def _send_record(self) -> None:
        record = RequestRecord()
        record.CopyFrom(self._record)  # the sender reads it later
        self._recorder.sender.send_record(record)
        self._worker.unstored.append((time.monotonic(), lambda: self._recorder.tasks.start(self._recompute())))

    async def _recompute(self) -> None:
        """Has another worker score the finished rollout with capture. Rows that did arrive still win."""
        record, token_ids = self._record, from_tensor(self._record.token_ids)
        job = replace(
            self._job,
            request=Request(capture=self._job.request.capture, scoring=True),
            prompt=replace(self._job.prompt, scored=token_ids[record.prompt_length :]),
            attempt=len(record.workers),
            recomputed_end=len(token_ids),
        )
        scoring = _Scoring(record.request_id)

        def start(worker: Worker) -> None:
            self.move(worker, len(token_ids))
            worker.engine.submit(replace(job, rollouts=[scoring]))

        try:
            await self._recorder.placement.place(Need(job.request, job.prompt, 1, start, self._worker))
            await scoring.ended
        except RolltapError as failure:
            log.warning("%s may lack activations that its worker had not stored: %s", record.request_id, failure)
        else:
            self._send_record()
        self._recorder.placement.review()


class _Scoring:
    """A rollout whose output nobody needs."""

    sample_index = 0

    def __init__(self, request_id: str) -> None:
        self.request_id = request_id
        self.ended: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def receive(self, chunk: Chunk) -> None:
        if chunk.finish_reason == ABORT:
            self.fail(RolltapError("its recomputation was aborted"))
        elif chunk.finish_reason and not self.ended.done():
            self.ended.set_result(None)

    def fail(self, failure: RolltapError) -> None:
        if not self.ended.done():
            self.ended.set_exception(failure)

    def leave(self) -> None:
        """It is short, so it stays."""
