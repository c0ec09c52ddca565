"""Registers "rolltap" as a rollout backend of verl. See docs/guides/verl.md.

verl imports this module in each of its processes when VERL_USE_EXTERNAL_MODULES names it.
"""

import asyncio
import hashlib
import re
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, fields
from functools import lru_cache
from types import SimpleNamespace
from typing import Any, Self, cast

import torch
from verl.workers.rollout import base, replica

from rolltap.client import AdapterWeights, AsyncClient, Client, Options, Rollout

__all__: list[str] = []

_NAME = "rolltap"
_STEP_VERSION = re.compile(r"step-(\d+)")


@dataclass(frozen=True)
class _Settings:
    """The keys of `rollout.engine_kwargs.rolltap`."""

    router: str = "127.0.0.1:7400"
    model: str | None = None
    adapter: str = "verl"
    share_gpus: bool = False
    telemetry: str = "127.0.0.1:7401"

    @classmethod
    def of(cls, config: Any) -> Self:
        given, known = config.engine_kwargs.get(_NAME) or {}, [field.name for field in fields(cls)]
        if unknown := sorted(set(given) - set(known)):
            raise ValueError(f"unknown key {unknown[0]} in engine_kwargs.{_NAME}; the keys are {', '.join(known)}")
        settings = cls(**given)
        if settings.share_gpus and not config.free_cache_engine:
            raise ValueError("share_gpus needs rollout.free_cache_engine=True, or verl would not wake the workers")
        return settings


@dataclass
class _Episode:
    """One run of an agent loop. Only `verl_runs` makes them."""

    labels: dict[str, Any]
    last_request_id: str | None = None


_episode: ContextVar[_Episode] = ContextVar("episode")


class Server:
    """Takes the place of a Ray actor's handle. verl copies it to each agent worker, which then calls the router."""

    def __init__(self, config: Any, router: str, model: str | None) -> None:
        self._router = router
        self._response_length: int = config.response_length
        self._total_length: int = min(config.prompt_length + config.response_length, config.max_model_len or 1 << 31)
        self._seed: int | None = config.seed if config.full_determinism else None
        self._defaults = {
            "model": model,
            "repetition_penalty": config.repetition_penalty,
            "ignore_eos": config.ignore_eos,
            "routed_experts": config.enable_rollout_routing_replay,
        }

    @property
    def generate(self) -> Any:
        return SimpleNamespace(remote=self._generate)

    async def _generate(
        self, request_id: str, prompt_ids: Sequence[int], sampling_params: Mapping[str, Any], **others: Any
    ) -> Any:
        for name, value in others.items():
            if value:
                raise ValueError(f"{name} is not supported: the router serves text")
        options = {**self._defaults, **sampling_params}
        with_logprobs = options.pop("logprobs", False)
        if options.get("n", 1) != 1:
            raise ValueError("n must be 1 in sampling_params: verl takes one rollout from a call")
        room = max(1, min(self._response_length, self._total_length - len(prompt_ids)))
        options.setdefault("max_tokens", options.pop("max_new_tokens", room))
        if self._seed is not None:  # the request's id then numbers the sample in its batch
            digest = hashlib.sha256(f"{self._seed} {request_id}".encode()).digest()
            options.setdefault("seed", int.from_bytes(digest[:7]))
        if episode := _episode.get(None):
            options["labels"] = episode.labels | dict(options.get("labels") or {})
        client = _async_client(self._router, asyncio.get_running_loop())
        [rollout] = await client.generate([prompt_ids], **cast(Options, options))
        if episode:
            episode.last_request_id = rollout.request_id
        return replica.TokenOutput(
            token_ids=rollout.token_ids.tolist(),
            log_probs=rollout.logprobs.tolist() if with_logprobs else None,
            routed_experts=rollout.routed_experts,
            stop_reason="aborted" if rollout.finish_reason == "abort" else "completed",
            extra_fields={**_steps(rollout), "num_cached_tokens": rollout.cached_tokens},
        )


class Replica(replica.RolloutReplica):  # type: ignore[misc]
    """verl makes one for each group of its GPUs. They all stand for the same router, so only the first controls it."""

    async def launch_servers(self) -> None:
        self._settings = settings = _Settings.of(self.config)
        lora = self.model_config.get("lora") or {}
        adapted = (self.model_config.get("lora_rank") or lora.get("rank")) and not lora.get("merge")
        self._server_address = settings.router
        self._server_handle = Server(self.config, settings.router, settings.adapter if adapted else settings.model)
        await self._control(Client.workers)  # a wrong address or token fails now, and not in the first step

    async def init_standalone(self, *_: Any) -> None:
        raise ValueError(f"rollout.name={_NAME} needs the hybrid engine, and serves no reward or teacher model")

    init_colocated = init_standalone

    async def sleep(self) -> None:
        if self._settings.share_gpus:
            await self._control(Client.sleep)

    async def wake_up(self) -> None:
        if self._settings.share_gpus:
            await self._control(Client.wake)

    async def abort_all_requests(self, reject_request: bool = False) -> None:
        await self._control(Client.pause, "abort")

    async def resume_generation(self) -> None:
        await self._control(Client.resume)

    async def clear_kv_cache(self) -> None:
        await self._control(Client.flush_cache)

    async def _control(self, call: Callable[..., object], *arguments: object) -> None:
        if self.replica_rank == 0:
            with Client(self._settings.router) as client:  # verl runs each of these calls in a new event loop
                await asyncio.to_thread(call, client, *arguments, model=self._settings.model)


class WeightSender(base.BaseRollout):  # type: ignore[misc]
    """Lives in each rank of the trainer. Rank 0 sends the weights."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        self._settings = _Settings.of(self.config)
        self._client = Client(self._settings.router) if torch.distributed.get_rank() == 0 else None
        self._step = 0

    async def resume(self, tags: list[str]) -> None:
        """An update needs no wake, so the workers sleep until verl has freed the GPUs for the KV cache."""
        if self._client and self._settings.share_gpus and "kv_cache" in tags:
            self._client.wake(model=self._settings.model)

    async def release(self) -> None:
        if self._client and self._settings.share_gpus:
            self._client.sleep(model=self._settings.model)

    async def update_weights(
        self,
        weights: Iterable[tuple[str, Any]],
        peft_config: Mapping[str, Any] | None = None,
        base_sync_done: bool = False,
        global_steps: int | None = None,
    ) -> None:
        """With LoRA, verl sends the base weights once under PEFT's names for them, and then only the adapter."""
        self._step = self._step if global_steps is None else global_steps
        tensors = ((name.replace(".base_layer.", "."), tensor) for name, tensor in weights)
        adapter = self._settings.adapter if peft_config and base_sync_done else None
        try:
            if self._client:
                self._client.update_weights(
                    AdapterWeights(peft_config, tensors) if adapter else tensors,
                    version=f"step-{self._step}",
                    model=self._settings.model,
                    adapter=adapter,
                )
        finally:
            deque(tensors, maxlen=0)  # gathering a shard is a collective, so no rank may stop early


@lru_cache(maxsize=16)
def _async_client(router: str, _loop: asyncio.AbstractEventLoop) -> AsyncClient:
    """An agent worker gets a new copy of `Server` for each request, and the copies share this connection."""
    return AsyncClient(router)


def _steps(rollout: Rollout) -> dict[str, int | None]:
    """The training steps whose weights sampled the rollout. verl measures staleness by them."""
    steps = [int(found[1]) for span in rollout.weight_versions if (found := _STEP_VERSION.fullmatch(span.version))]
    first, last = min(steps, default=None), max(steps, default=None)
    return {"global_steps": last, "min_global_steps": first, "max_global_steps": last}


replica.RolloutReplicaRegistry.register(_NAME, lambda: Replica)
base._ROLLOUT_REGISTRY[_NAME, "async"] = f"{__name__}.{WeightSender.__name__}"
