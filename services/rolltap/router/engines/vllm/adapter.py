"""Drives vLLM through its token routes (--enable-scale-out) and its control routes (VLLM_SERVER_DEV_MODE=1)."""

import asyncio
import re
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.model_settings import with_overrides
from rolltap._wire.stamps import read_stamp
from rolltap.router.engines.base import DAMAGED, Job
from rolltap.router.engines.http.fresh_read import FreshRead
from rolltap.router.engines.http.lora import LoraRules
from rolltap.router.engines.http.transport import Transport, release_number
from rolltap.router.engines.vllm.pauses import PauseControl
from rolltap.router.engines.vllm.reply import VllmReply
from rolltap.router.engines.vllm.request import FIELDS, PROCESSED, RAW, check_request, generate_body
from rolltap.router.engines.vllm.scoring import read_scores, score_body
from rolltap.router.request import Request
from rolltap.serving.options.validation import MAX_TOP_LOGPROBS
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PauseMode, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse

GATHER_SECONDS = 1.0  # between the chunks of a rollout that is not streamed

_GENERATE = "/inference/v1/generate"
_FIRST_VERSION = "default"
_POSITIONAL_NOISE = (0, 36)  # from this release on, seeded noise is known to depend only on the seed and position
_SCORES_AFTER_CACHE = (0, 36)  # from this release on, prompt logprobs are known to be whole after a cache hit
_CACHED_MODEL = re.compile(r".*/models--([^/]+?)--([^/]+)/snapshots/[0-9a-f]+")
_PAUSES = {PAUSE_MODE_KEEP: "keep", PAUSE_MODE_ABORT: "abort"}


class VllmAdapter:
    kind = "vllm"
    lora: LoraRules

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._control = PauseControl(transport)
        self._version = FreshRead(self._read_version, "")
        self._description = DescribeResponse()
        self._logprobs_mode = ""
        self._max_logprobs = 0
        self._launched_with = ""
        self._release: tuple[int, ...] = ()
        self._updating = False

    async def recognises(self) -> bool:
        return await self._transport.status("/version") == 200

    async def describe(self) -> DescribeResponse:
        if (status := await self._transport.status("/health")) != 200:
            raise self._transport.lost(f"/health answered {status}")
        if self._updating or self._control.moving:  # vLLM's engine core answers nothing while it moves weights
            return self._description
        if not self._logprobs_mode:
            for path, switch in ((_GENERATE, "--enable-scale-out"), ("/weight_info", "VLLM_SERVER_DEV_MODE=1")):
                if await self._transport.status(path) == 404:
                    raise self._transport.unfit(f"has no {path}: start it with {switch}")
            self._release = release_number((await self._transport.get("/version"))["version"])
        description = await self._settings()
        description.paused = await self._control.is_paused()
        description.weight_version = await self._version.read()
        self._description = description
        return description

    def check_request(self, request: Request) -> None:
        check_request(request, self._logprobs_mode, self._max_logprobs, self._description.model.vocab_size)

    async def generate(self, job: Job, sample_index: int, name: str) -> AsyncGenerator[Chunk]:
        """Yields tokens as soon as their weight version is known.

        vLLM names a rollout's weight versions only at its end. A token is released sooner only if the server, asked
        after that token arrived, still has the version that it had before the rollout began.
        """
        context_length = self._description.model.context_length
        body = generate_body(job, sample_index, name, context_length, self._release >= _POSITIONAL_NOISE)
        reply = VllmReply(self._transport, job.request.outputs, self._version.latest)
        news = asyncio.Event()

        async def read() -> None:
            try:
                async with aclosing(self._transport.events(_GENERATE, body, job.trace_context)) as events:
                    async for event in events:
                        reply.add(event)
                        news.set()
            finally:
                news.set()

        reader = asyncio.create_task(read())
        try:
            while not (reader.done() or job.request.outputs.routed_experts):  # expert rows also come only at the end
                await news.wait()
                if not job.request.stream:
                    await asyncio.wait([reader], timeout=GATHER_SECONDS)
                news.clear()
                if (count := len(reply.held)) and not reader.done():
                    if await self._version.read() != reply.version:
                        break
                    yield reply.release(count)
            await reader
        finally:
            reader.cancel()
            await asyncio.gather(reader, return_exceptions=True)
        for chunk in reply.rest():
            yield chunk

    async def score(self, job: Job, name: str) -> Chunk:
        body = score_body(job, name, self._description.model.context_length, self._release >= _SCORES_AFTER_CACHE)
        reply = await self._transport.post(_GENERATE, body, job.trace_context)
        with self._transport.reading("prompt_logprobs"):
            return read_scores(reply, job)

    async def abort(self, name: str) -> None:
        await self._transport.post("/abort_requests", {"request_ids": [f"generate-tokens-{name}"]})

    async def pause(self, mode: PauseMode) -> None:
        await self._control.pause(_PAUSES.get(mode, "wait"))

    async def resume(self) -> None:
        await self._control.resume()

    async def flush_cache(self) -> None:
        await self._control.flush_cache()

    async def sleep(self) -> None:
        await self._control.sleep()

    async def wake(self, *, only_weights: bool) -> None:
        await self._control.wake(only_weights=only_weights)

    async def check_update(self) -> None:
        """`describe` has already used the control routes."""

    async def update_weights(self, source: WeightsSource, previous: WeightsSource | None) -> None:
        was_paused, old = await self._control.is_paused(), await self._version.read()
        self._updating = True
        try:
            await self.pause(PAUSE_MODE_KEEP)
            await self._name_weights(DAMAGED)  # in case this router dies between the load and its naming
            try:
                await self._load(source)
            except RolltapError as failure:
                launch = WeightsSource(version=_FIRST_VERSION, folder=self._launched_with)
                if not await self._go_back(old, previous, launch if launch.folder != source.folder else None):
                    raise self._transport.unfit(
                        f"is paused without whole weights until an update succeeds: {failure}"
                    ) from None
                if not was_paused:
                    await self.resume()
                raise self._transport.unfit(f"is back on {read_stamp(old)} after a failed load: {failure}") from None
            if not was_paused:
                await self.resume()
        finally:
            self._updating = False

    async def _load(self, source: WeightsSource) -> None:
        call = {"method": "reload_weights", "kwargs": {"weights_path": source.folder}}
        await self._transport.post("/collective_rpc", call)
        await self.flush_cache()
        await self._name_weights(source.version)

    async def _go_back(self, version: str, *sources: WeightsSource | None) -> bool:
        """Reloads the weights `version` after a failed load, which vLLM makes in place. Returns whether that worked."""
        for source in sources:
            if source is not None and source.version == version:
                with suppress(RolltapError):
                    await self._load(source)
                    return True
        return False

    async def _name_weights(self, version: str) -> None:
        await self._transport.post("/update_weight_version", {"new_version": version})
        await self._version.read()

    async def _read_version(self) -> str:
        with self._transport.reading("weight_version"):
            return str((await self._transport.get("/weight_info"))["weight_version"])

    async def _settings(self) -> DescribeResponse:
        """Reads the server's settings. This runs at every health check, since a server may restart with other flags."""
        config = (await self._transport.get("/server_info?config_format=json"))["vllm_config"]
        model = config["model_config"]
        if model["logprobs_mode"] not in (RAW, PROCESSED):
            raise self._transport.unfit(f"returns no logprobs with --logprobs-mode {model['logprobs_mode']}")
        if model.get("return_sampling_mask"):
            raise self._transport.unfit(
                "has no logprobs from before the filters: start it without --return-sampling-mask"
            )
        cached = _CACHED_MODEL.fullmatch(model["model"])  # offline, vLLM swaps a model's name for this path
        name = f"{cached[1]}/{cached[2]}" if cached else model["model"]
        description = await self._transport.model_config(name)
        served = model.get("served_model_name")
        description.model.name, description.model.path = name if served in (None, model["model"]) else served, name
        description.model.settings = with_overrides(description.model.settings, model.get("hf_overrides") or {})
        description.model.context_length = model["max_model_len"]
        can = description.capabilities
        can.max_running = config["scheduler_config"]["max_num_seqs"]
        limit = description.model.vocab_size if model["max_logprobs"] < 0 else model["max_logprobs"]
        can.max_top_logprobs = max(min(limit - 1, MAX_TOP_LOGPROBS), 0)
        can.sampling_mask = can.engine_options = can.score = True
        self._max_logprobs = limit
        can.indexer_topk = 0
        lora = config.get("lora_config") or {}
        can.max_adapters = lora.get("max_cpu_loras") or 0
        can.max_adapter_rank = lora.get("max_lora_rank") or 0
        self.lora = LoraRules("/v1", can.max_adapter_rank, rereads_folders=True, scales_by_root=True)
        can.fields.extend(FIELDS)
        # With one expert for each token, a layer that has no experts cannot be told from a layer that chose expert 0.
        if can.experts_per_token < 2 or not config.get("aux_output_config", {}).get("enable_return_routed_experts"):
            can.experts_per_token = 0
        description.dtype = model.get("dtype", "").removeprefix("torch.")
        on_cpu = str(config.get("parallel_config", {}).get("worker_cls")).endswith(".CPUWorker")
        if not (model.get("enable_sleep_mode") or on_cpu):  # on a CPU, vLLM frees nothing
            description.sleep_refusal = "start vLLM with --enable-sleep-mode"
        self._logprobs_mode, self._launched_with = model["logprobs_mode"], model["model"]
        return description
