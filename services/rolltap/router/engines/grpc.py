"""The engine for rolltap's own worker. One gRPC stream carries every rollout."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncGenerator, Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import grpc
from google.protobuf.message import DecodeError, Message
from grpc_health.v1 import health_pb2, health_pb2_grpc

from rolltap._wire import errors
from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.codec.weight_data import Part, read_data
from rolltap._wire.codec.worker_steps import read_check, unpack_step
from rolltap._wire.credentials import Credentials, open_channel
from rolltap._wire.shared_tensors import NONE_KEPT, Kept
from rolltap._wire.tensors import to_tensor
from rolltap.router.engines.base import Job, Receiver, Update
from rolltap.router.engines.grpc_update import GrpcUpdate
from rolltap.router.engines.kept_arrays import KeptArrays
from rolltap.router.engines.options.translation import without_idle
from rolltap.router.engines.stream_checks import StreamChecks
from rolltap.router.request import Request
from rolltap.router.shared_arrays import digests_in
from rolltap.serving.process.tasks import Tasks
from rolltap.v1 import worker_pb2 as pb
from rolltap.v1.fleet_pb2 import PauseMode, WeightsGroup, WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.v1.worker_pb2 import DescribeResponse, ServeRequest, Submission

_SERVICE = "rolltap.v1.WorkerService"
_SHORT_TOKENS = 16_384


class GrpcEngine:
    kind = "rolltap"
    stages = True

    def __init__(self, url: str, credentials: Credentials) -> None:
        self.url = url
        self.flushed = False
        self._channel = open_channel(url.removeprefix("grpc://"), credentials.tls, aio=True, balanced=False)
        self._metadata = credentials.metadata
        self._eos_token_ids: frozenset[int] = frozenset()  # the end tokens that the worker stops at without being told
        self._link: asyncio.Task[None] | None = None  # reads the Serve stream while the worker is connected
        # Without the stream's reader or its writer, every rollout would wait for ever, so all of them fail and move.
        self._tasks = Tasks(lambda _: self.disconnect("the router could not handle its stream; see the router's log"))
        self._new_keys = itertools.count()
        self._rollouts: dict[int, Receiver] = {}
        self._keys: dict[Receiver, int] = {}
        # Submissions, cancels and aborts that wait to be sent.
        self._short: deque[tuple[Submission, Kept]] = deque()  # unsent submissions, by the length of their prompts
        self._long: deque[tuple[Submission, Kept]] = deque()
        self._cancels: list[int] = []
        self._aborts: list[int] = []
        self._has_news = asyncio.Event()
        self._checks_on_stream = False
        self._checks = StreamChecks(self._has_news)

    @property
    def rollouts(self) -> Collection[Receiver]:
        return self._keys.keys()

    @property
    def connected(self) -> bool:
        return self._link is not None

    async def check(self, timeout: float) -> DescribeResponse:
        description = None
        if self._link and self._checks_on_stream:
            description, timeout = await self._checks.ask(timeout / 4), timeout * 3 / 4
        if description is None:  # the stream gave no healthy answer, and these RPCs find the cause
            asked = health_pb2.HealthCheckRequest(service=_SERVICE)
            with self._translating():
                health = await health_pb2_grpc.HealthStub(self._channel).Check(asked, timeout=timeout)
            if health.status != health.SERVING:
                raise errors.error("WORKER_LOST", "it says that it is not serving")
            description = DescribeResponse.FromString(await self._call("Describe", pb.DescribeRequest(), timeout))
            self._eos_token_ids = frozenset(description.model.eos_token_ids)
            self._link = self._link or self._tasks.start(self._run_link())
        # A write that meets the end of the stream can lose the status with which a stopping worker ends it.
        self._checks_on_stream = not description.stopping
        return description

    def check_request(self, request: Request) -> None:
        """Refuses nothing: this worker's Capabilities express everything that it cannot do."""

    def submit(self, job: Job) -> None:
        request = job.request
        submission = Submission(
            prompt_token_ids=to_tensor(job.prompt.token_ids),
            scored_token_ids=None if job.prompt.scored is None else to_tensor(job.prompt.scored),
            sampling=request.sampling,
            outputs=request.outputs,
            capture=request.capture,
            edits=request.edits or None,
            capture_start=job.prompt.lineage.capture_start,
            stream=request.stream,
            cache_salt=request.cache_salt,
            engine_options=without_idle(request.engine_options) or None,
            timeout_seconds=None if request.deadline is None else max(request.deadline - time.monotonic(), 1e-3),
            request_time=job.request_time,
            origin=request.origin if request.capture else None,
            attempt=job.attempt,
            resumed_tokens=request.resumed_tokens,
            recomputed_end=job.recomputed_end,
            weight_version=job.weight_version,
            adapter=request.adapter,
            grammar=request.grammar.message if request.grammar else None,
            trace_context=job.trace_context or None,
        )
        submission.sampling.ClearField("stop")
        known = () if request.sampling.ignore_eos else self._eos_token_ids
        submission.sampling.stop_token_ids.extend(
            request.end_token_ids.difference(known, request.sampling.stop_token_ids)
        )
        if request.capture:
            submission.capture.ClearField("fraction")
            submission.capture.ClearField("allow_recompute")
        for rollout in job.rollouts:
            key = self._keys[rollout] = next(self._new_keys)
            self._rollouts[key] = rollout
            submission.rollouts.add(key=key, request_id=rollout.request_id, sample_index=job.sample_index(rollout))
        arrays = NONE_KEPT
        if request.arrays:
            arrays = {digest: request.arrays[digest] for digest in digests_in(request.outputs.readouts, request.edits)}
        # A short prompt does not wait for megabytes of long ones to be sent.
        (self._long if len(job.prompt.token_ids) > _SHORT_TOKENS else self._short).append((submission, arrays))
        self._has_news.set()

    def cancel(self, rollout: Receiver) -> None:
        key = self._keys.get(rollout)
        if key is not None:
            self._forget(key)
            self._cancels.append(key)
            self._has_news.set()

    def abort(self, rollout: Receiver) -> None:
        if rollout in self._keys:
            self._aborts.append(self._keys[rollout])
            self._has_news.set()

    def disconnect(self, why: str) -> None:
        self._drop_link(
            errors.error("WORKER_LOST", f"lost the worker {self.url}: {why}", retry_after=1, worker=self.url)
        )

    async def pause(self, mode: PauseMode) -> None:
        await self._call("PauseWorker", pb.PauseWorkerRequest(mode=mode))

    async def resume(self) -> None:
        await self._call("ResumeWorker", pb.ResumeWorkerRequest())

    async def flush_cache(self) -> None:
        await self._call("FlushWorker", pb.FlushWorkerRequest())

    async def sleep(self) -> None:
        await self._call("SleepWorker", pb.SleepWorkerRequest())

    async def wake(self, *, only_weights: bool = False) -> None:
        if not only_weights:  # the worker itself takes the memory that a load needs
            await self._call("WakeWorker", pb.WakeWorkerRequest())

    async def check_folder(self, folder: str) -> None:
        """The worker checks the folder itself."""

    def open_update(self, source: WeightsSource, previous: StoredUpdate, catch_up: pb.CatchUp | None = None) -> Update:
        method: Any = self._channel.stream_stream(f"/{_SERVICE}/StageUpdate")
        return GrpcUpdate(partial(method, metadata=self._metadata), self._translating, source, catch_up)

    async def read_weights(self, stamp: str, adapter: str = "") -> AsyncGenerator[Part]:
        method: Any = self._channel.unary_stream(f"/{_SERVICE}/ReadWeights")
        request = pb.ReadWeightsRequest(weight_version=stamp, adapter=adapter)
        call = method(request.SerializeToString(), metadata=self._metadata)
        try:
            with self._translating():
                async for data in call:
                    yield read_data(data) or pb.ReadWeightsResponse.FromString(data).part
        finally:
            call.cancel()

    async def join_group(self, group: WeightsGroup) -> None:
        await self._call("JoinGroup", pb.JoinGroupRequest(group=group))

    async def leave_group(self, name: str) -> None:
        await self._call("LeaveGroup", pb.LeaveGroupRequest(name=name))

    async def remove_adapter(self, adapter: str, stamp: str) -> None:
        await self._call("RemoveWorkerAdapter", pb.RemoveWorkerAdapterRequest(adapter=adapter, weight_version=stamp))

    async def close(self) -> None:
        self.disconnect("the router is stopping")
        await self._channel.close()

    async def _call(self, rpc: str, request: Message, timeout: float | None = None) -> bytes:
        call: Any = self._channel.unary_unary(f"/{_SERVICE}/{rpc}")
        with self._translating():
            return bytes(await call(request.SerializeToString(), timeout=timeout, metadata=self._metadata))

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except grpc.RpcError as failure:
            error = errors.from_rpc(failure, self.url)
            # Passed on unchanged, this error would seem to blame the token of the router's caller.
            if isinstance(error, errors.ACCESS_ERRORS):
                message = f"the worker {self.url} refuses the router's token ({error}): give both one --admin-token"
                error = errors.error("WORKER_LOST", message, worker=self.url)
            raise error from None

    def _forget(self, key: int) -> Receiver | None:
        rollout = self._rollouts.pop(key, None)
        if rollout is not None:
            del self._keys[rollout]
        return rollout

    def _drop_link(self, failure: errors.RolltapError) -> None:
        if self._link is not None:
            self._link.cancel()
        rollouts = list(self._keys)
        self._link, self._rollouts, self._keys, self._short, self._long = None, {}, {}, deque(), deque()
        self._cancels, self._aborts = [], []
        self._checks.give_up()
        for rollout in rollouts:
            rollout.fail(failure)

    async def _run_link(self) -> None:
        self.flushed = False
        # The stream has no deserializer, so that replies stay bytes and their arrays can be views of them.
        call: Any = self._channel.stream_stream(f"/{_SERVICE}/Serve", ServeRequest.SerializeToString)(
            metadata=self._metadata
        )
        writer = self._tasks.start(self._write(call))
        try:
            async for data in call:
                self._deliver(data)
            self.disconnect("it ended its stream")
        except grpc.aio.AioRpcError as failure:
            self.flushed = errors.from_rpc(failure, self.url).reason == "STOPPING"
            if self.flushed:
                self._drop_link(errors.error("STOPPING", f"the worker {self.url} has stopped", worker=self.url))
            else:
                self.disconnect(f"{failure.code().name}: {failure.details()}")
        finally:
            writer.cancel()
            call.cancel()

    async def _write(self, call: Any) -> None:
        kept = KeptArrays()
        while True:
            await self._has_news.wait()
            message = self._next_submissions(kept)
            message.check = self._checks.take_unsent()
            if not (self._short or self._long):  # a cancel must not overtake its submission
                message.cancel_keys.extend(self._cancels)
                message.abort_keys.extend(self._aborts)
                self._cancels, self._aborts = [], []
                self._has_news.clear()
            try:
                await call.write(message)
            except (grpc.RpcError, asyncio.InvalidStateError):
                return  # the stream has ended, and `_run_link` reads its status

    def _next_submissions(self, kept: KeptArrays) -> ServeRequest:
        """Takes a message's worth of submissions. One whose arrays the worker lacks begins a new message."""
        message, size = ServeRequest(), 0
        for unsent in (self._short, self._long):
            while unsent and size < MAX_REPLY_BYTES:
                submission, arrays = unsent[0]
                if arrays and (lacking := kept.use(arrays)):
                    if size:
                        return message
                    kept.send(lacking, message)
                    size += sum(array.nbytes for array in lacking.values())
                else:
                    size += submission.ByteSize()
                    message.submissions.append(submission)
                    unsent.popleft()
        return message

    def _deliver(self, data: bytes) -> None:
        try:
            if check := read_check(data):
                self._checks.receive(check)
                return
            chunks, failures = unpack_step(data)
        except (ValueError, DecodeError) as fault:
            message = f"the worker {self.url} sent a malformed message: {fault}"
            self._drop_link(errors.error("BAD_WORKER_REPLY", message, worker=self.url))
            return
        for chunk in chunks:
            rollout = self._forget(chunk.index) if chunk.finish_reason else self._rollouts.get(chunk.index)
            if rollout is not None:
                rollout.receive(chunk)
        for failure in failures:
            for key in failure.keys:
                if (rollout := self._forget(key)) is not None:
                    rollout.fail(errors.from_message(failure.error, worker=self.url))
