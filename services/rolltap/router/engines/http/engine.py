"""The engine for a stock HTTP server, with a request and a task for each rollout or batch of rollouts.

An Adapter knows the server's API.
"""

import asyncio
import copy
import logging
import secrets
from collections.abc import AsyncGenerator, Callable, Collection, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field, replace
from functools import partial

from rolltap._wire.chunks import ABORT, Chunk
from rolltap._wire.codec.weight_data import Part
from rolltap._wire.credentials import ANONYMOUS, Credentials
from rolltap._wire.errors import RolltapError, error, invalid
from rolltap._wire.model_settings import parse_settings
from rolltap._wire.stamps import adapted_stamp
from rolltap.router.engines.base import Job, Receiver, Update
from rolltap.router.engines.http.adapter import Adapter, Batching
from rolltap.router.engines.http.folders import check_folder, check_values
from rolltap.router.engines.http.lora import Loaded, StockAdapters
from rolltap.router.engines.http.phased import requests_to_check, run_phases
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.router.engines.http.scoring import score
from rolltap.router.engines.http.transport import Transport
from rolltap.router.engines.http.update import FolderUpdate
from rolltap.router.engines.sglang.adapter import SglangAdapter
from rolltap.router.engines.vllm.adapter import VllmAdapter
from rolltap.router.request import Request
from rolltap.serving.model.checkpoints import FOLDER_FIELD
from rolltap.serving.process.tasks import Tasks
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PauseMode, WeightsGroup, WeightsSource
from rolltap.v1.fleet_store_pb2 import StoredUpdate
from rolltap.v1.worker_pb2 import CatchUp, DescribeResponse, ModelInfo

log = logging.getLogger(__name__)

ABORT_SECONDS = 3.0  # how long an aborted rollout waits for the worker's last tokens
_LORA_OPTIONS = {"lora_path", "lora_id", "model"}


_ADAPTERS: Sequence[Callable[[Transport], Adapter]] = (SglangAdapter, VllmAdapter)


def _new_name() -> str:
    return secrets.token_hex(16)


@dataclass
class _Run:
    """One rollout's request to the server, or its part of a batch."""

    adapter: Adapter
    lora_name: str  # of the request's LoRA adapter, if it has one
    lora: Loaded | None = None  # the version of that adapter that it runs with
    task: asyncio.Task[None] = field(init=False)
    name: str = field(default_factory=_new_name)
    batch: Sequence[Receiver] = ()  # the rollouts that share its request and its task
    aborted: bool = False
    weight_version: str = ""
    cached_tokens: int = 0


class HttpEngine:
    stages = False

    def __init__(
        self, url: str, model: str | None, credentials: Credentials = ANONYMOUS, trust_remote_code: bool = False
    ) -> None:
        self.url = url
        self.kind = ""
        self.connected = self.flushed = False
        self._transport = Transport(url, model, credentials, trust_remote_code)
        self._adapter: Adapter | None = None
        self._batching: Batching | None = None  # the adapter, if it has batches
        self._batched = self._max_batched = 0  # rollouts in batches
        self._was_down = True
        self._model = ModelInfo()
        self._weight_version = ""  # at the last check
        self._loras = StockAdapters(self._transport)
        self._max_loras = 0
        self._unloading: set[Loaded] = set()
        self._runs: dict[Receiver, _Run] = {}
        # A dead task may have left a rollout waiting, so all of them fail here and move as if the worker were lost.
        self._tasks = Tasks(lambda _: self.disconnect("the router failed to handle a rollout; see its log"))

    @property
    def rollouts(self) -> Collection[Receiver]:
        return self._runs.keys()

    async def check(self, timeout: float) -> DescribeResponse:
        try:
            async with asyncio.timeout(timeout):
                adapter = await self._recognise() if self._was_down else self._known()
                with self._transport.reading("description"):
                    description = await adapter.describe()
                loras = await self._loras.latest() if description.capabilities.max_adapters else {}
        except TimeoutError:
            raise self._transport.lost(f"it did not answer within {timeout:g} s") from None
        except RolltapError:
            self._was_down = True
            raise
        description.capabilities.grammar = True
        self._adapter, self.kind, self._was_down, self.connected = adapter, adapter.kind, False, True
        self._model, self._weight_version = description.model, description.weight_version
        self._batching = adapter if isinstance(adapter, Batching) else None
        # A rollout that has ended keeps its place on the worker until its batch ends. The router sends a worker more
        # than it can run, so this many places can be held without starving the worker.
        self._max_batched = description.capabilities.max_running // 2
        self._max_loras = description.capabilities.max_adapters
        description.adapters.clear()
        description.adapters.update({name: each.stamp for name, each in loras.items()})
        if self._max_loras:
            self._tidy_loras(paused=description.paused)
        return description

    def check_request(self, request: Request) -> None:
        if request.adapter and (names := sorted(request.engine_options.keys() & _LORA_OPTIONS)):
            raise invalid(f"engine_options[{names[0]}]", "the request's `model` has chosen an adapter already")
        if self._adapter is not None:
            for part in requests_to_check(request, self._adapter.kind):
                self._adapter.check_request(part)

    def submit(self, job: Job) -> None:
        for rollout in self._submit_batches(job):
            run = self._runs[rollout] = _Run(self._known(), job.request.adapter)
            run.task = self._tasks.start(self._follow(job, rollout, run))

    def cancel(self, rollout: Receiver) -> None:
        if run := self._runs.pop(rollout, None):
            if not any(other.task is run.task for other in map(self._runs.get, run.batch) if other):
                run.task.cancel()
            self._tasks.start(self._stop(run))

    def abort(self, rollout: Receiver) -> None:
        if (run := self._runs.get(rollout)) and not run.aborted:
            run.aborted = True
            self._tasks.start(self._abort(rollout, run))

    def disconnect(self, why: str) -> None:
        self.connected, self._was_down = False, True
        for rollout in list(self._runs):
            if rollout in self._runs:  # one rollout's failure may cancel others of its call
                self.cancel(rollout)
                rollout.fail(self._transport.lost(why))

    async def pause(self, mode: PauseMode) -> None:
        await self._known().pause(mode)
        if mode == PAUSE_MODE_ABORT:  # a paused server holds back the requests that it has not begun
            for rollout in list(self._runs):
                self.abort(rollout)

    async def resume(self) -> None:
        await self._known().resume()

    async def flush_cache(self) -> None:
        await self._known().flush_cache()

    async def sleep(self) -> None:
        await self._known().sleep()

    async def wake(self, *, only_weights: bool = False) -> None:
        await self._known().wake(only_weights=only_weights)

    async def check_folder(self, folder: str) -> None:
        if self.connected:
            await self._check_update(folder)

    def open_update(self, source: WeightsSource, previous: StoredUpdate, catch_up: CatchUp | None = None) -> Update:
        return FolderUpdate(self, source, previous, catch_up)

    def read_weights(self, stamp: str, adapter: str = "") -> AsyncGenerator[Part]:
        raise needs_backend(self.kind, "part", f"{self.url} cannot give its weights to a peer")

    async def join_group(self, group: WeightsGroup) -> None:
        raise needs_backend(self.kind, "part.source.group", f"{self.url} takes weights only from a folder")

    async def leave_group(self, name: str) -> None:
        """Does nothing, since a stock server joins no group."""

    async def remove_adapter(self, adapter: str, stamp: str) -> None:
        versions = [each for each in await self._loras.versions.read() if each.adapter == adapter]
        if versions and versions[-1].stamp == stamp:
            self._fail_runs_of(adapter)
            for version in versions:  # oldest first, so that no older version ever reads as the latest
                await self._loras.unload(version, self._known().lora)

    async def check_source(self, source: WeightsSource) -> None:
        if source.HasField("check"):
            problem = f"{self.url} cannot try weights without serving them"
            raise needs_backend(self._known().kind, "part.source.check", problem)
        if not source.folder:
            raise needs_backend(self._known().kind, FOLDER_FIELD, f"{self.url} takes weights only from a folder")
        if source.adapter:
            known, checkpoints = self._known(), [self._transport.model or "", self._model.path]
            await self._loras.check(source, known.kind, known.lora, self._max_loras, checkpoints)
        else:
            await self._check_update(source.folder)

    async def update_weights(self, source: WeightsSource, previous: WeightsSource | None) -> None:
        await self.check_source(source)
        if source.adapter:
            await self._loras.load(source, self._known().lora)
        else:
            await self._known().update_weights(source, previous)

    async def close(self) -> None:
        self.disconnect("the router is stopping")
        await self._tasks.wait()  # until the server has been told to stop its rollouts
        await self._transport.close()

    async def _check_update(self, folder: str) -> None:
        await self._known().check_update()
        config, checkpoints = self._transport.config, [self._transport.model or "", self._model.path]
        settings = parse_settings(self._model.settings)
        await asyncio.to_thread(check_folder, folder, self.kind, config, settings, checkpoints)
        await asyncio.to_thread(check_values, folder, quantized=hasattr(config, "quantization_config"))

    def _tidy_loras(self, *, paused: bool) -> None:
        """Unloads the replaced versions that this router no longer runs, and ends the rollouts of removed adapters."""
        versions, in_use = self._loras.versions.latest, {run.lora for run in self._runs.values()}
        latest = {each.adapter: each for each in versions}
        for adapter in {each.adapter for each in in_use if each} - latest.keys():
            self._fail_runs_of(adapter)
        if paused:  # it may be asleep, and an unload can write to memory that it has freed
            return
        for version in set(versions) - {*latest.values(), *in_use, *self._unloading}:
            self._unloading.add(version)
            self._tasks.start(self._unload(version))

    async def _unload(self, version: Loaded) -> None:
        try:
            with suppress(RolltapError, TimeoutError):  # the next health check tries again
                async with asyncio.timeout(ABORT_SECONDS):
                    await self._loras.unload(version, self._known().lora)
        finally:
            self._unloading.remove(version)

    def _fail_runs_of(self, adapter: str) -> None:
        for rollout, run in list(self._runs.items()):
            if run.lora_name == adapter and rollout in self._runs:
                self.cancel(rollout)
                rollout.fail(_no_adapter(adapter))

    def _chunks(self, job: Job, rollout: Receiver, run: _Run) -> AsyncGenerator[Chunk]:
        if job.request.scoring:
            return score(run.adapter, job, run.name, self._model.context_length, self._weight_version)
        if not (grammar := job.request.grammar):
            return run.adapter.generate(job, job.sample_index(rollout), run.name)

        def generate(part: Job) -> AsyncGenerator[Chunk]:
            if part.request.resumed_tokens > job.request.resumed_tokens:
                self._tasks.start(self._stop(copy.copy(run)))
                run.name = _new_name()
            return run.adapter.generate(part, job.sample_index(rollout), run.name)

        return run_phases(job, grammar, run.adapter.kind, self._model.context_length, generate)

    async def _adapted(self, job: Job, rollout: Receiver, run: _Run) -> AsyncGenerator[Chunk]:
        """Runs the rollout on the latest version of its LoRA adapter, which it keeps to its end."""
        while True:
            if not (lora := (await self._loras.latest()).get(run.lora_name)):
                raise _no_adapter(run.lora_name)
            run.lora, started = lora, False
            try:
                own = replace(job, loaded_as=lora.name)
                async with aclosing(self._chunks(own, rollout, run)) as chunks:
                    async for chunk in chunks:
                        started, chunk.weight_version = True, adapted_stamp(lora.stamp, chunk.weight_version)
                        yield chunk
                return
            except RolltapError:
                if started or lora in await self._loras.versions.read():
                    raise  # otherwise the version was unloaded just before the request arrived

    def _known(self) -> Adapter:
        if self._adapter is None:
            raise self._transport.lost("it has not answered yet")
        return self._adapter

    async def _recognise(self) -> Adapter:
        for make in _ADAPTERS:
            adapter = make(self._transport)
            if await adapter.recognises():
                return adapter
        raise self._transport.lost("it answers as neither SGLang nor vLLM; give rolltap's own worker as grpc://")

    def _submit_batches(self, job: Job) -> Sequence[Receiver]:
        """Starts batches of the job's rollouts, and returns the rollouts that need a request each."""
        rest, request = job.rollouts, job.request
        if not self._batching or len(rest) < 2 or request.scoring or request.grammar or request.adapter:
            return rest
        size = self._batching.batch_size(job)
        while (count := min(size, len(rest), self._max_batched - self._batched)) > 1:
            batch, rest = rest[:count], rest[count:]
            runs = {rollout: _Run(self._known(), "", batch=batch) for rollout in batch}
            task = self._tasks.start(self._follow_batch(self._batching, job, runs))
            task.add_done_callback(partial(self._batch_ended, count))
            for run in runs.values():
                run.task = task
            self._runs |= runs
            self._batched += count
        return rest

    def _batch_ended(self, count: int, _: asyncio.Task[None]) -> None:
        self._batched -= count

    async def _follow_batch(self, adapter: Batching, job: Job, runs: dict[Receiver, _Run]) -> None:
        names = [run.name for run in runs.values()]
        try:
            replies = await adapter.generate_batch(job, list(map(job.sample_index, runs)), names)
        except Exception as fault:
            for rollout, run in runs.items():
                self._fail(rollout, run, fault)
            return
        for rollout, run in runs.items():
            try:
                for chunk in next(replies):
                    self._deliver(rollout, run, chunk)
                self._fail(rollout, run, None)
            except Exception as fault:
                self._fail(rollout, run, fault)

    async def _follow(self, job: Job, rollout: Receiver, run: _Run) -> None:
        try:
            chunks = self._adapted(job, rollout, run) if run.lora_name else self._chunks(job, rollout, run)
            async with aclosing(chunks):
                async for chunk in chunks:
                    if not self._deliver(rollout, run, chunk):
                        return
            self._fail(rollout, run, None)
        except Exception as fault:
            self._fail(rollout, run, fault)

    def _deliver(self, rollout: Receiver, run: _Run, chunk: Chunk) -> bool:
        """Returns False, and delivers nothing, if the run has ended."""
        if self._runs.get(rollout) is not run:
            return False
        if chunk.finish_reason:
            del self._runs[rollout]
        run.weight_version, run.cached_tokens = chunk.weight_version, chunk.cached_tokens
        rollout.receive(chunk)
        return True

    def _fail(self, rollout: Receiver, run: _Run, fault: Exception | None) -> None:
        """Fails a run unless it has ended. `fault` is None if its reply is over."""
        failure = fault if isinstance(fault, RolltapError) else None
        if fault and not failure:
            extra = {"request_id": rollout.request_id}
            log.error("could not handle a reply from %s", self.url, exc_info=fault, extra=extra)
            failure = self._transport.bad_reply("body", f"cannot be read ({type(fault).__name__}: {fault})")
        if self._runs.get(rollout) is run:
            del self._runs[rollout]
            self._tasks.start(self._stop(run))
            rollout.fail(failure or self._transport.lost("its reply ended before the rollout did"))

    async def _stop(self, run: _Run) -> None:
        """Tells the server to stop a rollout whose output is not wanted. A server that does not answer is ignored."""
        with suppress(RolltapError, TimeoutError):
            async with asyncio.timeout(ABORT_SECONDS):
                await run.adapter.abort(run.name)

    async def _abort(self, rollout: Receiver, run: _Run) -> None:
        """Aborts a rollout on the server. If no last chunk comes within ABORT_SECONDS, it makes an empty one.

        The rollouts of a batch are aborted together, since no caller learns their ids until the batch has ended.
        """
        with suppress(RolltapError, TimeoutError):
            async with asyncio.timeout(ABORT_SECONDS):
                await run.adapter.abort(run.name)
                await asyncio.wait([run.task])
        if self._runs.get(rollout) is run:
            self.cancel(rollout)
            rollout.receive(Chunk(0, {}, ABORT, run.weight_version, run.cached_tokens))


def _no_adapter(name: str) -> RolltapError:
    return error("NOT_FOUND", f"the adapter {name!r} has been removed", field="model")
