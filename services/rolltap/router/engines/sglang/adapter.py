"""Drives SGLang through its native HTTP routes.

The adapter never calls /health, which samples a token. On a paused server that fails, and leaves the server marked
unhealthy.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.model_settings import with_overrides
from rolltap.router.engines.base import Job
from rolltap.router.engines.http.transport import Transport, release_number
from rolltap.router.engines.sglang.reply import SglangReply
from rolltap.router.engines.sglang.request import FIELDS, Launch, check_request, generate_body
from rolltap.router.request import Request
from rolltap.serving.options.validation import MAX_TOP_LOGPROBS
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PauseMode, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse

_DEFAULT_RUNNING = 256
_POLL_SECONDS = 0.1
# This release and later ones are known to take seeds without a flag, and to keep the first model's path in
# /server_info.
_CURRENT = (1, 0, 1)


class SglangAdapter:
    kind = "sglang"
    _worker: DescribeResponse
    _launch: Launch

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._prefix = "/"  # of the model_info and server_info routes; "/get_" on an older build
        self._info: dict[str, Any] = {}
        self._generating = 0
        self._told_to_pause = False  # stands in for /ready on a build that lacks that route
        self._found_paused: bool | None = None  # during a flush or an update, whether the server was paused before it
        self._control = asyncio.Lock()

    async def recognises(self) -> bool:
        for prefix in ("/", "/get_"):
            if await self._transport.status(f"{prefix}model_info") == 200:
                self._prefix = prefix
                info = await self._transport.get(f"{prefix}model_info")
                return isinstance(info, dict) and "model_path" in info
        return False

    async def describe(self) -> DescribeResponse:
        paused = await self._paused()
        # SGLang's scheduler answers server_info itself, so the route reveals a hang. But the scheduler is also silent
        # while it loads weights, so a server that is paused or updating is not asked.
        if not self._info or not (paused or self._control.locked()):
            info = await self._transport.get(f"{self._prefix}server_info")
            await self._learn(info)
            self._info = info
        description = DescribeResponse(
            weight_version=await self._weight_version(),
            paused=paused if self._found_paused is None else self._found_paused,
        )
        description.MergeFrom(self._worker)
        return description

    def check_request(self, request: Request) -> None:
        check_request(request, self._launch)

    async def generate(self, job: Job, sample_index: int, name: str) -> AsyncGenerator[Chunk]:
        body = generate_body(job, sample_index, name, self._launch)
        reader = SglangReply(self._transport, job, self._worker)
        self._generating += 1
        try:
            async with aclosing(self._replies(body, job)) as replies:
                async for reply in replies:
                    for chunk in reader.read(reply):
                        yield chunk
                        if chunk.finish_reason:
                            return
        finally:
            self._generating -= 1

    async def abort(self, name: str) -> bool:
        await self._transport.post("/abort_request", {"rid": name})
        return True

    async def pause(self, mode: PauseMode) -> None:
        if mode not in (PAUSE_MODE_KEEP, PAUSE_MODE_ABORT):  # SGLang has no mode that waits
            while not await self._paused() and not await self._idle():
                await asyncio.sleep(_POLL_SECONDS)
        async with self._control:
            await self._transport.post(
                "/pause_generation", {"mode": "abort" if mode == PAUSE_MODE_ABORT else "retract"}
            )
            self._told_to_pause = True

    async def resume(self) -> None:
        async with self._control:
            await self._transport.post("/continue_generation", {})
            self._told_to_pause = False

    async def flush_cache(self) -> None:
        async with self._retracted():
            await self._transport.post("/flush_cache")

    async def update_weights(self, source: WeightsSource) -> None:
        async with self._retracted():
            update = {"model_path": source.folder, "weight_version": source.version, "flush_cache": True}
            await self._transport.post("/update_weights_from_disk", update)
            if await self._weight_version() != source.version:  # an older build ignores the field
                naming = {"new_version": source.version, "abort_all_requests": False}
                await self._transport.post("/update_weight_version", naming)

    async def _replies(self, body: dict[str, Any], job: Job) -> AsyncGenerator[Any]:
        if body["stream"]:
            async with aclosing(self._transport.events("/generate", body, job.trace_context)) as events:
                async for event in events:
                    yield event
        else:
            yield await self._transport.post("/generate", body, job.trace_context)

    async def _learn(self, info: dict[str, Any]) -> None:
        current = release_number(info.get("version", "")) >= _CURRENT
        name = info["model_path" if current else "tokenizer_path"]  # a weight update changes neither of these
        worker = await self._transport.model_config(name)
        model, able = worker.model, worker.capabilities
        model.name = name
        model.settings = with_overrides(model.settings, json.loads(info.get("json_model_override_args") or "{}"))
        model.context_length = info.get("max_req_len") or info.get("context_length") or model.context_length
        running = sum(
            rank.get("effective_max_running_requests_per_dp") or 0 for rank in info.get("internal_states", ())
        )
        able.max_running = running or info.get("max_running_requests") or _DEFAULT_RUNNING
        able.max_top_logprobs = min(MAX_TOP_LOGPROBS, model.vocab_size)
        able.sampling_mask = able.engine_options = True
        able.fields.extend(FIELDS)
        if not info.get("enable_return_routed_experts"):
            able.experts_per_token = 0
        if not info.get("enable_return_indexer_topk"):
            able.indexer_topk = 0
        deterministic = bool(info.get("enable_deterministic_inference"))
        takes_seeds = deterministic or (current and not info.get("speculative_algorithm"))
        self._worker, self._launch = worker, Launch(model.context_length, takes_seeds, deterministic)

    async def _weight_version(self) -> str:
        info = await self._transport.get(f"{self._prefix}model_info")
        with self._transport.reading("weight_version"):
            return str(info.get("weight_version") or "")

    async def _paused(self) -> bool:
        """A server that is warming up or shutting down also reads as paused, and so gets no new work."""
        status = await self._transport.status("/ready")
        return self._told_to_pause if status == 404 else status != 200

    async def _idle(self) -> bool:
        """Whether the server has no requests, those of other routers included.

        SGLang refuses a flush while it has any.
        """
        if self._generating:
            return False
        try:
            await self._transport.post("/flush_cache")
        except RolltapError as failure:
            if failure.metadata.get("status") != "400":
                raise
            return False
        return True

    @asynccontextmanager
    async def _retracted(self) -> AsyncIterator[None]:
        """Pauses the server and retracts its running requests, since the cache cannot be flushed while they use it.

        The requests continue afterwards, unless the server was already paused.
        """
        async with self._control:
            paused = self._found_paused = await self._paused()
            try:
                await self._transport.post("/pause_generation", {"mode": "retract"})
                yield
            finally:
                try:
                    if not paused:
                        await self._transport.post("/continue_generation", {})
                finally:
                    self._found_paused = None
