"""Sends the telemetry service a record of each rollout: its tokens, and which activation rows it should have."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import grpc
import numpy as np

from rolltap._wire import hooks, readouts
from rolltap._wire.chunks import ABORT, Chunk, join_arrays, weight_spans
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.credentials import open_channel
from rolltap._wire.ids import id_time
from rolltap._wire.labels import GROUP
from rolltap._wire.output_arrays import READOUT_PREFIX, Axis, output_schema
from rolltap._wire.rows import Rows, encode
from rolltap._wire.sender import CALL_BYTES
from rolltap._wire.stamps import span_fields
from rolltap._wire.tensors import Array, runs_of_ones, to_tensor
from rolltap.router.config import RouterConfig
from rolltap.router.engines.base import Job, Receiver
from rolltap.router.fleet.placement import Placement
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation.captures import CapturedRollout, Captures, remember
from rolltap.router.generation.record_spool import Entry, RecordSpool
from rolltap.router.generation.record_texts import add_texts
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Prompt, Request
from rolltap.router.shared_arrays import as_record_field
from rolltap.v1.spool_store_pb2 import SpooledCapture
from rolltap.v1.telemetry_pb2 import (
    CheckSharingRequest,
    CheckSharingResponse,
    Link,
    Origin,
    PositionRange,
    RequestRecord,
    Series,
    SharedRows,
    WeightSpan,
    WriteRequest,
)

# While this many finished rollouts wait for their activations to be recomputed, no new prompt that allows recomputation
# starts.
MAX_BACKLOG = 4096
# How long to wait for that backlog before a pause or a weight update.
_BACKLOG_SECONDS = 30
# How long a session's turn waits for the telemetry service to say whether the parent turn was deleted.
_CHECK_SECONDS = 2


class Recorder:
    def __init__(self, spool: RecordSpool, placement: Placement, vocabulary: Vocabulary, config: RouterConfig) -> None:
        self.spool = spool
        self.vocabulary = vocabulary
        self.model_name = config.model_name
        self.captures = Captures(spool, placement, config)
        # Request ids of recent session turns whose links this router has sent.
        self.linked: OrderedDict[str, None] = OrderedDict()
        self._credentials = config.access.calling
        self._channel = open_channel(str(config.telemetry), self._credentials.tls, aio=True)
        self._placement = placement
        self._record_all = config.record_all

    def wants(self, request: Request) -> bool:
        """Whether a request is recorded.

        A scoring request samples nothing, so it is recorded only if it has capture or labels.
        """
        return request.capture is not None or bool(request.labels) or (self._record_all and not request.scoring)

    async def wait_for_room(self, request: Request) -> None:
        """Waits until the queue for telemetry has room, and also the backlog if the request may add to it."""
        await self.spool.wait_for_room()
        while request.may_recompute and len(self.captures.backlog) >= MAX_BACKLOG:
            await asyncio.sleep(0.05)
            await self.spool.wait_for_room()

    async def finish_backlog(self) -> None:
        """Waits until finished rollouts' activations are recomputed, which needs the weights that sampled them."""
        await self.captures.finish_backlog(_BACKLOG_SECONDS)

    async def close(self) -> None:
        await self.captures.close()
        await self._channel.close()

    async def is_shareable(self, session_id: str, request_ids: Sequence[str]) -> bool:
        """Whether the stored rows of one exchange's turns can be shared: False if they were deleted or have expired.

        If the telemetry service does not answer in time, the result is True, so that an outage does not hold up a turn.
        """
        request = CheckSharingRequest(
            request_ids=request_ids, session_id=session_id, request_time=id_time(request_ids[0])
        )
        check = self._channel.unary_unary("/rolltap.v1.TelemetryService/CheckSharing")
        try:
            reply = await check(
                request.SerializeToString(), timeout=_CHECK_SECONDS, metadata=self._credentials.metadata
            )
        except grpc.RpcError:
            return True
        return CheckSharingResponse.FromString(reply).shareable

    async def note_stored_turn(self, origin: Origin, request_id: str) -> None:
        """Tells the telemetry service which try of a turn the session stored, so that the other tries are deleted."""
        await self.spool.until_safe([self.spool.send(request_id, Encoded.of(WriteRequest(stored_turns=[origin])))])

    def send_links(self, request: Request, prompt: Prompt, rollouts: Sequence[Receiver]) -> None:
        """Tells the telemetry service which other rollouts' rows these rollouts will share.

        Call this before the job waits for a worker, so that a deletion during the wait keeps those rows.
        """
        if request.capture is None or request.origin is None:
            return
        lineage, window = prompt.lineage, hooks.window(request.capture, len(prompt.token_ids))
        links = [link for link in lineage.links if link.request_id not in self.linked]
        for rollout in rollouts:
            if rows := _sibling_rows(prompt, window, rollouts[0], rollout) or lineage.prefix:
                own = Link(request_id=rollout.request_id, start=rows.end, previous_request_id=rows.request_id)
                own.running.CopyFrom(request.origin)
                links.append(own)
        for link in links:
            link.session_id = lineage.session_id
            link.request_time.CopyFrom(request.origin.call_time)
            self.spool.send(link.request_id, Encoded.of(WriteRequest(links=[link])))
            if link.session_id:
                remember(self.linked, link.request_id)

    def begin(self, job: Job, worker: Worker, first_id: str) -> list["Recording"]:
        """Starts a Recording for each of the job's rollouts. `first_id` is the request id of the prompt's first."""
        group_id = job.request.labels.get(GROUP) or first_id
        if job.request.capture is None:
            return [Recording(self, job, rollout, worker, group_id, (), range(0)) for rollout in job.rollouts]
        capturing = worker if worker.captures else self._placement.first_able(job.request.rescoring) or worker
        sites = hooks.sites(job.request.capture, hooks.available(capturing.description.capabilities.hooks))
        window = hooks.window(job.request.capture, len(job.prompt.token_ids))
        return [Recording(self, job, rollout, worker, group_id, sites, window) for rollout in job.rollouts]


class Recording:
    """Keeps one rollout's chunks until the rollout ends, and then makes its record."""

    def __init__(
        self,
        recorder: Recorder,
        job: Job,
        rollout: Receiver,
        worker: Worker,
        group_id: str,
        sites: tuple[hooks.Site, ...],
        window: range,
    ) -> None:
        lineage, length = job.prompt.lineage, len(job.prompt.token_ids)
        self._recorder = recorder
        self._job = replace(job, rollouts=())
        self._worker = worker
        self._sites = sites
        self._window = window
        self._chunks: list[Chunk] = []
        self._all_live = worker.captures  # whether each token was captured as it was sampled
        self._record = RequestRecord(
            request_id=rollout.request_id,
            model=recorder.model_name or worker.description.model.name,
            model_settings=worker.description.model.settings,
            request_time=job.request_time,
            prompt_length=length,
            sampling=job.request.sampling,
            sample_index=rollout.sample_index,
            workers=[worker.url],
            session_id=lineage.session_id,
            turn=lineage.turn,
            parent_request_id=lineage.parent_request_id,
            scored=job.request.scoring,
            adapter=job.request.adapter,
            origin=job.request.origin,
            labels=job.request.labels,
            group_id=group_id,
        )
        self._sibling_rows = _sibling_rows(job.prompt, window, job.rollouts[0], rollout)

    def move(self, worker: Worker, valid_end: int) -> None:
        """Notes a new attempt on `worker`. It captures every row again, since the last attempt's rows may be lost."""
        self._record.workers.append(worker.url)
        self._record.attempt_ends.append(valid_end)
        self._worker, self._sibling_rows = worker, None
        self._all_live &= worker.captures

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk.copy())

    def send(self) -> list[Entry]:
        """Spools the record, and returns the entries that must be safe before the rollout's last chunk goes out.

        A rollout that was cut short keeps its tokens.
        """
        record, request, arrays = self._record, self._job.request, join_arrays(self._chunks)
        if not len(arrays.get("token_ids", ())):
            return []
        token_ids = np.concatenate([arrays["prompt_token_ids"], arrays["token_ids"]])
        record.token_ids.CopyFrom(to_tensor(token_ids))
        record.logprobs.CopyFrom(to_tensor(arrays["logprobs"]))
        if "constrained" in arrays:
            record.constrained.extend(PositionRange(start=a, end=b) for a, b in runs_of_ones(arrays["constrained"]))
        record.end_time.FromNanoseconds(time.time_ns())
        record.finish_reason = self._chunks[-1].finish_reason or ABORT
        record.weight_versions.extend(WeightSpan(**span_fields(span)) for span in weight_spans(self._chunks))
        for readout in request.outputs.readouts:
            record.readouts.append(readouts.summary(readout, arrays[READOUT_PREFIX + readout.name]))
        add_texts(record, token_ids, self._chunks, self._recorder.vocabulary, request.transcript)
        entries = list(self._send_series(arrays, len(token_ids)))
        self._chunks = []
        if request.capture is None:
            return [*entries, self._recorder.spool.send_record(record, as_record_field(request.edits, request.arrays))]
        rollout = CapturedRollout(self._recorder.captures, self._capture(len(token_ids)), request, self._worker, [])
        return entries + rollout.begin(self._sibling_rows, all_live=self._all_live)

    def _send_series(self, arrays: Mapping[str, Array], length: int) -> Iterator[Entry]:
        """Sends the output arrays that telemetry stores, for a rollout of `length` prompt and output tokens."""
        record, request = self._record, self._job.request
        ends = {Axis.OUTPUT: length, Axis.PASS: length - 1}  # no pass consumes the last token
        for name, (kind, _) in output_schema(request.outputs, self._worker.description).items():
            if kind.stored:
                end = ends[kind.axis]
                start = end - len(arrays[name])
                record.series.append(Series(hook=name, start=start, end=end))
                rows = Rows(
                    record.model,
                    record.request_id,
                    len(record.attempt_ends),
                    record.request_time,
                    start,
                    {(name, None): [arrays[name]]},
                    origin=request.origin,
                )
                for write in encode(rows, CALL_BYTES):
                    yield self._recorder.spool.send(record.request_id, write)

    def _capture(self, length: int) -> SpooledCapture:
        job, lineage = self._job, self._job.prompt.lineage
        capture = SpooledCapture(
            record=self._record,
            series=hooks.series(self._sites, self._window, length - 1),
            capture=job.request.capture,
            capture_start=lineage.capture_start,
            trace_context=job.trace_context,
        )
        for series in capture.series:
            series.shared.extend(filter(None, [lineage.prefix]))
        return capture


def _sibling_rows(prompt: Prompt, window: range, first: Receiver, rollout: Receiver) -> SharedRows | None:
    """The prompt rows that `rollout` shares with `first`. A worker stores them only under a job's first rollout."""
    start, end = max(window.start, prompt.lineage.capture_start), min(window.stop, len(prompt.token_ids))
    if rollout is first or start >= end:
        return None
    return SharedRows(request_id=first.request_id, start=start, end=end)
