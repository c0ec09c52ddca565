"""WorkerService. Everything here runs on the event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Hashable, Iterable

from google.protobuf.unknown_fields import UnknownFieldSet

from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.model.checkpoints import TokenizerCheck
from rolltap.serving.process.lifecycle import LINGER_SECONDS, until
from rolltap.serving.rpc.handlers import Context
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1 import worker_pb2
from rolltap.v1.worker_pb2 import DescribeRequest, DescribeResponse, ServeRequest, Submission
from rolltap.worker.backends.torch.backend import EngineLoop
from rolltap.worker.backends.torch.chunks import Report
from rolltap.worker.backends.torch.decode_loop import Engine
from rolltap.worker.backends.torch.weights.transports import read_update, to_its_end
from rolltap.worker.config import WorkerConfig
from rolltap.worker.rpc.monitor import Watch
from rolltap.worker.rpc.stream import Stream
from rolltap.worker.rpc.submissions import read_submission

log = logging.getLogger(__name__)


class WorkerService:
    def __init__(
        self,
        config: WorkerConfig,
        engine: Engine,
        engine_loop: EngineLoop,
        watch: Watch,
        tokenizer_check: TokenizerCheck | None,
    ) -> None:
        self._config = config
        self._engine = engine  # only read from here
        self._loop = engine_loop
        self._watch = watch
        self._tokenizer_check = tokenizer_check
        self._updating = asyncio.Lock()
        self._streams: set[Stream] = set()
        self._stopping = False
        self._farewell: RolltapError | None = None

    async def describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        description = self._engine.describe()
        description.stopping = self._stopping
        return description

    async def pause_worker(
        self, request: worker_pb2.PauseWorkerRequest, context: Context
    ) -> worker_pb2.PauseWorkerResponse:
        await asyncio.wrap_future(self._loop.pause(request.mode))
        return worker_pb2.PauseWorkerResponse()

    async def resume_worker(
        self, request: worker_pb2.ResumeWorkerRequest, context: Context
    ) -> worker_pb2.ResumeWorkerResponse:
        await asyncio.wrap_future(self._loop.resume())
        return worker_pb2.ResumeWorkerResponse()

    async def flush_worker(
        self, request: worker_pb2.FlushWorkerRequest, context: Context
    ) -> worker_pb2.FlushWorkerResponse:
        await asyncio.wrap_future(self._loop.flush_cache())
        return worker_pb2.FlushWorkerResponse()

    async def update_worker(
        self, requests: AsyncIterator[worker_pb2.UpdateWorkerRequest], context: Context
    ) -> worker_pb2.UpdateWorkerResponse:
        if self._updating.locked():
            raise error("UPDATE_UNDER_WAY", "the worker is taking another update; send this one when that has ended")
        async with self._updating:
            version, weights = await read_update(requests, self._engine.model, self._tokenizer_check)
            await to_its_end(asyncio.wrap_future(self._loop.update(version, weights)))
        return worker_pb2.UpdateWorkerResponse()

    async def serve(self, requests: AsyncIterator[ServeRequest], context: Context) -> AsyncIterator[bytes]:
        if self._farewell:
            raise self._farewell
        stream = Stream(self._watch)
        self._streams.add(stream)
        reader = asyncio.create_task(self._read(stream, requests))
        try:
            async for message in stream.messages():
                yield message
        finally:
            reader.cancel()
            self._streams.remove(stream)
            self._cancel(stream, list(stream.live))

    def deliver(self, reports: dict[Hashable, Report]) -> None:
        for stream in self._streams:
            if report := reports.get(stream):
                self._check_reader(stream)
                stream.report(report)

    async def drain(self, stop_seconds: float, flush_seconds: float) -> None:
        """Waits for routers to move its rollouts, or for those to end, and for their rows. Then ends every stream."""
        self._stopping = True
        if not await until(lambda: not any(stream.live for stream in self._streams), stop_seconds):
            count = sum(len(stream.live) for stream in self._streams)
            log.warning("giving up %d rollouts that outlasted --stop-seconds", count)
            for stream in self._streams:
                keys = list(stream.live)
                self._cancel(stream, keys)
                stream.send((), [(error("STOPPING", "the worker has stopped (--stop-seconds)"), keys)])
        if await until(lambda: not self._engine.describe().unstored_seconds, flush_seconds):
            self._farewell = error("STOPPING", "the worker has stopped")
        else:
            self._farewell = error("WORKER_LOST", "the worker stopped with rows that it could not store")
        for stream in self._streams:
            stream.end_with(self._farewell)
        await until(lambda: not self._streams, LINGER_SECONDS)  # so that routers hear it before a check fails

    async def _read(self, stream: Stream, requests: AsyncIterator[ServeRequest]) -> None:
        try:
            async for request in requests:
                self._check_reader(stream)
                if stream.broken:
                    return
                self._take(stream, request)
        except Exception as failure:
            self._break(stream, failure)
        else:
            stream.end_of_input()

    def _take(self, stream: Stream, request: ServeRequest) -> None:
        refused: list[tuple[RolltapError, list[int]]] = []
        try:
            if len(UnknownFieldSet(request)):  # it may have been meant for any of the submissions
                check_known(request)
        except RolltapError as failure:
            refused.append((failure, [each.key for one in request.submissions for each in one.rollouts]))
        else:
            for submission in request.submissions:
                try:
                    self._submit(stream, submission)
                except RolltapError as failure:
                    refused.append((failure, [each.key for each in submission.rollouts]))
        # A failure ends its keys, so an earlier rollout that has one of them must end too.
        self._cancel(stream, [*request.cancel_keys, *(key for _, keys in refused for key in keys)])
        if aborted := [stream.live[key] for key in request.abort_keys if key in stream.live]:
            self._loop.abort(aborted)
        stream.send((), refused)

    def _submit(self, stream: Stream, submission: Submission) -> None:
        if self._stopping:
            raise error("STOPPING", "the worker is stopping")
        count, limit = len(submission.rollouts), self._config.max_running + self._config.max_waiting
        room = f"the worker holds at most {limit} rollouts (--max-running plus --max-waiting)"
        if count > limit:
            raise invalid("rollouts", f"has {count}, and {room}")
        request = read_submission(submission, self._engine.description, stream)
        if any(rollout.key in stream.live for rollout in request.rollouts):
            raise invalid("rollouts", "a key is already in use on this stream")
        if count + sum(len(each.live) for each in self._streams) > limit:
            raise error("OVERLOADED", f"{room}, and has no room for {count} more")
        stream.live.update((rollout.key, rollout) for rollout in request.rollouts)
        self._watch.begin(request, submission.trace_context)
        self._loop.submit(request)

    def _check_reader(self, stream: Stream) -> None:
        """Looks before more is queued, so that one large step is never held against a prompt reader."""
        if stream.unsent_bytes > self._config.max_unsent_mb * MIB:
            problem = f"over {self._config.max_unsent_mb:g} MiB of the worker's stream is unread (--max-unsent-mb)"
            self._break(stream, error("SLOW_READER", problem))

    def _break(self, stream: Stream, failure: Exception) -> None:
        stream.fail(failure)
        self._cancel(stream, list(stream.live))  # now, since the call may be stuck in a write

    def _cancel(self, stream: Stream, keys: Iterable[int]) -> None:
        if rollouts := stream.forget(keys):
            self._loop.cancel(rollouts)
