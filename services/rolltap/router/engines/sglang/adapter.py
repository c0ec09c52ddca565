"""Drives SGLang through its native HTTP routes.

The adapter never calls /health, which samples a token. On a paused server that fails, and leaves the server marked
unhealthy.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager, suppress
from typing import Any

from rolltap._wire.chunks import Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.model_settings import with_overrides
from rolltap._wire.stamps import read_stamp
from rolltap.router.engines.base import DAMAGED, Job
from rolltap.router.engines.http.lora import LoraRules
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.router.engines.http.transport import Transport, release_number
from rolltap.router.engines.sglang.request import FIELDS, Launch, batch_size, check_request
from rolltap.router.engines.sglang.rollouts import POLL_SECONDS, SglangRollouts
from rolltap.router.engines.sglang.scoring import score
from rolltap.router.request import Request
from rolltap.serving.model.checkpoints import FOLDER_FIELD
from rolltap.serving.model.lora import MAX_ADAPTERS
from rolltap.serving.options.validation import MAX_TOP_LOGPROBS
from rolltap.v1.fleet_pb2 import PAUSE_MODE_ABORT, PAUSE_MODE_KEEP, PauseMode, WeightsSource
from rolltap.v1.worker_pb2 import DescribeResponse

_OLDEST = "1.0.1"
# SGLang drops the LoRA of a layer on the left unless the adapter also has those on the right.
_FUSED = {"q_proj": ["v_proj"], "k_proj": ["q_proj"], "v_proj": ["q_proj"], "up_proj": ["gate_proj"]}
_DTYPES = {"half": "float16", "float": "float32", **{name: name for name in ("float16", "bfloat16", "float32")}}
_BEGAN_LOADING = "Failed to update weights"  # how SGLang reports a failure that came after it had changed tensors

# SGLang labels a streamed token with the version that it has when the token leaves its detokenizer, and a pause does
# not wait for that. A small model loads sooner. If this wait is too short, the rollout's last reply shows it and fails.
_DETOKENIZER_SECONDS = 0.3


class SglangAdapter:
    kind = "sglang"
    lora: LoraRules
    _worker: DescribeResponse
    _launch: Launch

    def __init__(self, transport: Transport) -> None:
        self._transport = transport
        self._rollouts = SglangRollouts(transport)
        self._described = self._has_admin_key = False
        self._found_paused: bool | None = None  # during a flush or an update, whether the server was paused before it
        self._control = asyncio.Lock()

    async def recognises(self) -> bool:
        if await self._transport.status("/model_info") != 200:
            return False
        info = await self._transport.get("/model_info")
        return isinstance(info, dict) and "model_path" in info

    async def describe(self) -> DescribeResponse:
        paused = await self._paused()
        # SGLang's scheduler answers server_info itself, so the route reveals a hang. But the scheduler is also silent
        # while it loads weights, so a server that is paused or updating is not asked.
        if not self._described or not (paused or self._control.locked()):
            await self._learn(await self._transport.get("/server_info"))
        description = DescribeResponse(
            weight_version=str((await self._transport.get("/model_info"))["weight_version"] or ""),
            paused=paused if self._found_paused is None else self._found_paused,
        )
        description.MergeFrom(self._worker)
        return description

    def check_request(self, request: Request) -> None:
        check_request(request, self._launch)

    def generate(self, job: Job, sample_index: int, name: str) -> AsyncGenerator[Chunk]:
        return self._rollouts.generate(job, sample_index, name, self._worker, self._launch)

    def batch_size(self, job: Job) -> int:
        return batch_size(job, self._launch)

    async def generate_batch(
        self, job: Job, sample_indices: Sequence[int], names: Sequence[str]
    ) -> Iterator[list[Chunk]]:
        return await self._rollouts.generate_batch(job, sample_indices, names, self._worker, self._launch)

    async def score(self, job: Job, name: str) -> Chunk:
        return await score(self._transport, job, name, self._launch)

    async def abort(self, name: str) -> None:
        await self._rollouts.abort(name)

    async def pause(self, mode: PauseMode) -> None:
        await self._check_admin("mode")
        if mode not in (PAUSE_MODE_KEEP, PAUSE_MODE_ABORT):  # SGLang has no mode that waits
            while not await self._paused() and not await self._flush_if_idle():
                await asyncio.sleep(POLL_SECONDS)
        async with self._control:
            if mode == PAUSE_MODE_ABORT:
                await self._transport.post("/pause_generation", {"mode": "abort"})
            else:
                await self._retract()

    async def resume(self) -> None:
        if self._has_admin_key:  # nothing can have paused a server that has none
            async with self._control:
                await self._transport.post("/continue_generation", {})

    async def flush_cache(self) -> None:
        if not await self._flush_if_idle():
            await self._check_admin("flush_cache")
            async with self._retracted():
                await self._transport.post("/flush_cache")

    async def sleep(self) -> None:
        async with self._control:
            await self._retract()
            await self._transport.post("/release_memory_occupation", {})

    async def wake(self, *, only_weights: bool) -> None:
        async with self._control:
            await self._transport.post("/resume_memory_occupation", {"tags": ["weights"] if only_weights else None})

    async def check_update(self) -> None:
        await self._check_admin(FOLDER_FIELD)

    async def update_weights(self, source: WeightsSource, previous: WeightsSource | None) -> None:
        async with self._retracted():
            info = await self._transport.get("/model_info")
            old = WeightsSource(version=str(info["weight_version"] or ""), folder=info["model_path"])
            try:
                await self._load(source)
            except RolltapError as failure:
                # SGLang goes back by reading its last folder again, which the trainer may since have overwritten.
                launched = not read_stamp(old.version).update_id and old.folder != source.folder
                if _BEGAN_LOADING in str(failure) and not await self._go_back(old, launched, previous):
                    self._found_paused = True
                    naming = {"new_version": DAMAGED, "abort_all_requests": False}
                    await self._transport.post("/update_weight_version", naming)
                raise

    async def _load(self, source: WeightsSource) -> None:
        update = {"model_path": source.folder, "weight_version": source.version, "flush_cache": True}
        await self._transport.post("/update_weights_from_disk", update)

    async def _go_back(self, old: WeightsSource, launched: bool, previous: WeightsSource | None) -> bool:
        if old.version != DAMAGED and (launched or (previous and previous.version == old.version)):
            with suppress(RolltapError):
                await self._load(old)
                return True
        return False

    async def _learn(self, info: dict[str, Any]) -> None:
        if release_number(info["version"]) < release_number(_OLDEST):
            raise self._transport.unfit(f"is SGLang {info['version']}, and the router needs {_OLDEST} or later")
        if info.get("preferred_sampling_params"):
            raise self._transport.unfit("would add options to every request: drop --preferred-sampling-params")
        name = info["model_path"]  # the path at launch, which a weight update does not change
        worker = await self._transport.model_config(name)
        model, able = worker.model, worker.capabilities
        model.name, model.path = info.get("served_model_name") or name, name
        model.settings = with_overrides(model.settings, json.loads(info.get("json_model_override_args") or "{}"))
        # SGLang's longest prompt is a few tokens short of its context. The router's context ends one token after that,
        # so that SGLang takes every prompt that the router does, and can continue every rollout.
        model.context_length = info["max_req_input_len"] + 1
        able.max_running = sum(rank["effective_max_running_requests_per_dp"] for rank in info["internal_states"])
        able.max_top_logprobs = min(MAX_TOP_LOGPROBS, model.vocab_size)
        able.sampling_mask = able.engine_options = able.score = True
        able.fields.extend(FIELDS)
        if not info.get("enable_return_routed_experts"):
            able.experts_per_token = 0
        if not info.get("enable_return_indexer_topk"):
            able.indexer_topk = 0
        worker.dtype = _DTYPES.get(info.get("dtype", ""), "")  # with "auto", SGLang does not say what it chose
        keeps_weights = info.get("enable_memory_saver") and info.get("enable_weights_cpu_backup")
        if not (keeps_weights or info.get("device") == "cpu"):  # on a CPU, SGLang frees nothing
            worker.sleep_refusal = "start SGLang with --enable-memory-saver and --enable-weights-cpu-backup"
        if info.get("enable_lora"):  # SGLang unloads an adapter to stay within its limit, and a replacement needs two
            able.max_adapters = (info.get("max_host_loras") or MAX_ADAPTERS + 1) - 1
            able.max_adapter_rank = info.get("max_lora_rank") or 0
        self.lora = LoraRules("", able.max_adapter_rank, fused=_FUSED)
        deterministic = bool(info.get("enable_deterministic_inference"))
        takes_seeds = deterministic or not info.get("speculative_algorithm")
        self._worker, self._launch = worker, Launch(model.context_length, model.vocab_size, takes_seeds, deterministic)
        self._described, self._has_admin_key = True, bool(info["admin_api_key"])  # SGLang sends a placeholder for it

    async def _check_admin(self, field: str) -> None:
        """Fails, with no effect on the server, unless the router may use its control routes."""
        if not self._has_admin_key:
            raise needs_backend(
                self.kind,
                field,
                f"{self._transport.url} cannot pause, which a weight update and a flush under load also need: "
                "start SGLang with --admin-api-key, and give the router that key as --engine-token",
            )
        await self._transport.status("/pause_generation")  # SGLang checks the key before it refuses the GET

    async def _paused(self) -> bool:
        """A server that is warming up or shutting down also reads as paused, and so gets no new work."""
        return await self._transport.status("/ready") != 200

    async def _flush_if_idle(self) -> bool:
        """Returns False if the server has requests, those of other routers included. SGLang then refuses a flush."""
        if self._rollouts.running:
            return False
        try:
            await self._transport.post("/flush_cache")
        except RolltapError as failure:
            if failure.metadata.get("status") != "400":
                raise
            return False
        return True

    async def _retract(self) -> None:
        """Pauses the server, and frees the keys and values of its requests, which compute them again afterwards."""
        async with self._rollouts.cut(self._paused):
            await self._transport.post("/pause_generation", {"mode": "retract"})
        if self._rollouts.running:
            await asyncio.sleep(_DETOKENIZER_SECONDS)

    @asynccontextmanager
    async def _retracted(self) -> AsyncIterator[None]:
        """Retracts the running requests, since the cache cannot be flushed while they use it.

        The requests continue afterwards, unless the server was already paused.
        """
        async with self._control:
            self._found_paused = await self._paused()
            try:
                await self._retract()
                yield
            finally:
                try:
                    if not self._found_paused:
                        await self._transport.post("/continue_generation", {})
                finally:
                    self._found_paused = None
