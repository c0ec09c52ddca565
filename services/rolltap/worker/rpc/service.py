"""Implements WorkerService for any backend. Everything here runs on the event loop."""

import asyncio
import logging
from collections.abc import AsyncIterator, Hashable, Mapping

from google.protobuf.unknown_fields import UnknownFieldSet

from rolltap._wire.errors import RolltapError, error, invalid
from rolltap.serving.process.lifecycle import LINGER_SECONDS, until
from rolltap.serving.process.memory_budget import MemoryBudget
from rolltap.serving.rpc.handlers import Context
from rolltap.serving.rpc.unknown_fields import check_known
from rolltap.v1 import worker_pb2
from rolltap.v1.worker_pb2 import DescribeRequest, DescribeResponse, ServeRequest, Submission
from rolltap.worker.backend import Backend, Report
from rolltap.worker.config import WorkerConfig
from rolltap.worker.rpc.launch_digest import launch_digest
from rolltap.worker.rpc.monitor import WorkerMonitor
from rolltap.worker.rpc.stream import ServeStream
from rolltap.worker.rpc.submissions import check_submission
from rolltap.worker.rpc.updates import Updates

log = logging.getLogger(__name__)


class WorkerService:
    def __init__(self, config: WorkerConfig, backend: Backend, monitor: WorkerMonitor, budget: MemoryBudget) -> None:
        self._config = config
        self._backend = backend
        self._description = backend.describe()  # for the model and the capabilities, which never change
        self._monitor = monitor
        self._budget = budget
        self._updates = Updates(backend)
        self._launch_digest = launch_digest(config.model)  # it blocks, but the port is not open yet
        self._streams: set[ServeStream] = set()
        self._stopping = False
        self._farewell: RolltapError | None = None

    async def describe(self, request: DescribeRequest, context: Context) -> DescribeResponse:
        return self._describe()

    def _describe(self) -> DescribeResponse:
        description = self._backend.describe()
        description.stopping, description.launch_digest = self._stopping, self._launch_digest
        description.weight_version, description.updating = self._updates.version, self._updates.under_way
        description.adapters.clear()
        description.adapters.update(self._updates.adapters)
        return description

    async def pause_worker(
        self, request: worker_pb2.PauseWorkerRequest, context: Context
    ) -> worker_pb2.PauseWorkerResponse:
        await self._backend.pause(request.mode)
        return worker_pb2.PauseWorkerResponse()

    async def resume_worker(
        self, request: worker_pb2.ResumeWorkerRequest, context: Context
    ) -> worker_pb2.ResumeWorkerResponse:
        await self._backend.resume()
        return worker_pb2.ResumeWorkerResponse()

    async def flush_worker(
        self, request: worker_pb2.FlushWorkerRequest, context: Context
    ) -> worker_pb2.FlushWorkerResponse:
        await self._backend.flush_cache()
        return worker_pb2.FlushWorkerResponse()

    async def sleep_worker(
        self, request: worker_pb2.SleepWorkerRequest, context: Context
    ) -> worker_pb2.SleepWorkerResponse:
        await self._backend.sleep()
        return worker_pb2.SleepWorkerResponse()

    async def wake_worker(
        self, request: worker_pb2.WakeWorkerRequest, context: Context
    ) -> worker_pb2.WakeWorkerResponse:
        await self._backend.wake()
        return worker_pb2.WakeWorkerResponse()

    async def update_worker(
        self, requests: AsyncIterator[worker_pb2.UpdateWorkerRequest], context: Context
    ) -> worker_pb2.UpdateWorkerResponse:
        await self._updates.update(requests)
        return worker_pb2.UpdateWorkerResponse()

    def stage_update(
        self, requests: AsyncIterator[bytes], context: Context
    ) -> AsyncIterator[worker_pb2.StageUpdateResponse]:
        return self._updates.update_in_steps(requests)

    def read_weights(
        self, request: worker_pb2.ReadWeightsRequest, context: Context
    ) -> AsyncIterator[worker_pb2.ReadWeightsResponse | bytes]:
        return self._updates.read_weights(request.weight_version, request.adapter)

    async def remove_worker_adapter(
        self, request: worker_pb2.RemoveWorkerAdapterRequest, context: Context
    ) -> worker_pb2.RemoveWorkerAdapterResponse:
        await self._updates.remove_adapter(request.adapter, request.weight_version)
        return worker_pb2.RemoveWorkerAdapterResponse()

    async def join_group(self, request: worker_pb2.JoinGroupRequest, context: Context) -> worker_pb2.JoinGroupResponse:
        await self._updates.groups.join(request.group)
        return worker_pb2.JoinGroupResponse()

    async def leave_group(
        self, request: worker_pb2.LeaveGroupRequest, context: Context
    ) -> worker_pb2.LeaveGroupResponse:
        self._updates.groups.leave(request.name)
        return worker_pb2.LeaveGroupResponse()

    async def serve(self, requests: AsyncIterator[ServeRequest], context: Context) -> AsyncIterator[bytes]:
        if self._farewell:
            raise self._farewell
        stream = ServeStream(self._backend, self._monitor, self._budget, self._config.max_unsent_mb)
        self._streams.add(stream)
        reader = asyncio.create_task(self._read(stream, requests))
        try:
            async for message in stream.messages():
                yield message
        finally:
            reader.cancel()
            self._streams.remove(stream)
            stream.close()

    def deliver(self, reports: Mapping[Hashable, Report]) -> None:
        self._updates.deliver(reports)
        for stream in self._streams:
            if report := reports.get(stream):
                try:
                    stream.check_reader()
                    stream.report(report)
                except Exception as failure:  # the event loop would only log it, and the router would wait for ever
                    stream.fail(failure)

    def lose_backend(self) -> None:
        """Ends every stream, and refuses new ones, so that routers move their rollouts to other workers."""
        self._farewell = error("WORKER_LOST", "the worker's engine has stopped; see its log")
        self._updates.lose_backend(self._farewell)
        for stream in self._streams:
            stream.end_with(self._farewell)

    async def drain(self, stop_seconds: float, flush_seconds: float) -> None:
        """Refuses new submissions, waits for the rollouts and their rows, and then ends every stream.

        The rollouts get `stop_seconds` to end or to be moved by their routers. Captured rows then get `flush_seconds`
        to be stored. If some are not, the streams end with WORKER_LOST, so that routers recompute them.
        """
        self._stopping = True
        self._updates.groups.close()
        if not await until(lambda: not any(stream.live for stream in self._streams), stop_seconds):
            count = sum(len(stream.live) for stream in self._streams)
            log.warning("giving up %d rollouts that outlasted --stop-seconds", count)
            for stream in self._streams:
                keys = list(stream.live)
                stream.cancel(keys)
                stream.send((), [(error("STOPPING", "the worker has stopped (--stop-seconds)"), keys)])
        if await until(lambda: not self._backend.describe().unstored_seconds, flush_seconds):
            self._farewell = error("STOPPING", "the worker has stopped")
        else:
            self._farewell = error("WORKER_LOST", "the worker stopped with rows that it could not store")
        for stream in self._streams:
            stream.end_with(self._farewell)
        # Routers must get the farewell before a health check fails.
        await until(lambda: not self._streams, LINGER_SECONDS)

    async def _read(self, stream: ServeStream, requests: AsyncIterator[ServeRequest]) -> None:
        try:
            async for request in requests:
                stream.check_reader()
                if stream.broken:
                    return
                self._take(stream, request)
                if request.check:
                    healthy = not (self._farewell or self._backend.problem())
                    stream.answer_check(request.check, self._describe() if healthy else None)
        except Exception as failure:
            stream.fail(failure)
        else:
            stream.end_of_input()

    def _take(self, stream: ServeStream, request: ServeRequest) -> None:
        """A refusal of `keep_tensors` ends the stream, because its router would go on naming those arrays."""
        stream.kept.drop(request.drop_tensors)
        stream.kept.keep(request.keep_tensors)
        if stream.broken:  # the arrays overdrew the memory budget
            return
        refused: list[tuple[RolltapError, list[int]]] = []
        try:
            if len(UnknownFieldSet(request)):  # an unknown field may apply to any submission, so all are refused
                check_known(request)
        except RolltapError as failure:
            refused.append((failure, [each.key for one in request.submissions for each in one.rollouts]))
        else:
            for submission in request.submissions:
                try:
                    self._submit(stream, submission)
                except RolltapError as failure:
                    refused.append((failure, [each.key for each in submission.rollouts]))
        # The router takes a failure as the end of its keys. So if a refused submission reused a live rollout's key,
        # that rollout must be cancelled too.
        stream.cancel([*request.cancel_keys, *(key for _, keys in refused for key in keys)])
        stream.abort(request.abort_keys)
        stream.send((), refused)

    def _submit(self, stream: ServeStream, submission: Submission) -> None:
        if self._stopping:
            raise error("STOPPING", "the worker is stopping")
        count, limit = len(submission.rollouts), self._config.max_running + self._config.max_waiting
        room = f"the worker holds at most {limit} rollouts (--max-running plus --max-waiting)"
        if count > limit:
            raise invalid("rollouts", f"has {count}, and {room}")
        kept = stream.kept.named_in(submission)
        check_submission(submission, self._description, kept)
        if any(rollout.key in stream.live for rollout in submission.rollouts):
            raise invalid("rollouts", "a key is already in use on this stream")
        if count + sum(len(each.live) for each in self._streams) > limit:
            raise error("OVERLOADED", f"{room}, and has no room for {count} more")
        stream.submit(submission, kept)
