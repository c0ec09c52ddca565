"""Joins a trainer's group, and receives its broadcasts into host memory."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

import torch
from torch._C._distributed_c10d import TCPStore

from rolltap._wire.errors import error, unsupported
from rolltap._wire.process_groups import (
    GROUP_TIMEOUT,
    SIZE_KEY,
    TorchGroup,
    address_towards,
    confine_nccl,
    in_daemon_thread,
)
from rolltap.v1.fleet_pb2 import GROUP_KIND_GLOO, GROUP_KIND_VLLM, WeightsGroup
from rolltap.worker.backends.shared.broadcast.vllm_group import NcclGroup, published_id

T = TypeVar("T")


class BroadcastGroup:
    """A `Group`. A worker is one rank, on its first device, however many ranks its engine has."""

    def __init__(self, settings: WeightsGroup, device_name: str) -> None:
        self._settings = settings
        device = torch.device("cpu") if settings.kind == GROUP_KIND_GLOO else nccl_device(device_name)
        self._group = NcclGroup(device) if settings.kind == GROUP_KIND_VLLM else TorchGroup(device)
        self._store: TCPStore | None = None  # never read; it keeps the connection to the trainer's store open

    async def join(self) -> None:
        await self._blocking(self._join, "could not join the trainer's group")

    async def receive(self, size: int, root: int) -> memoryview:
        def receive() -> memoryview:
            data = torch.empty(size, dtype=torch.uint8, device=self._group.device)
            self._group.broadcast(data, root)
            return data.cpu().numpy().data

        return await self._blocking(receive, "lost the trainer's broadcast")

    def close(self) -> None:
        self._group.close()

    def _join(self) -> None:
        settings, group = self._settings, self._group
        if isinstance(group, NcclGroup) and settings.nccl_id:
            return group.join(settings.nccl_id, settings.rank, settings.size)
        own_address = address_towards(settings.host, settings.port)
        store = self._store = TCPStore(settings.host, settings.port, settings.size, timeout=GROUP_TIMEOUT)
        if isinstance(group, NcclGroup):
            confine_nccl(own_address)
            return group.join(published_id(store), settings.rank, settings.size)
        store.set(SIZE_KEY, str(settings.size))
        return group.join(store, settings.name, settings.rank, settings.size, own_address)

    async def _blocking(self, work: Callable[[], T], problem: str) -> T:
        try:
            return await asyncio.wrap_future(in_daemon_thread(work))
        except (RuntimeError, OSError, ValueError) as failure:
            cause = str(failure).strip().partition("\n")[0]
            raise error("WORKER_FAILED", f"the worker {problem}: {cause}") from None


def nccl_device(name: str) -> torch.device:
    if name == "cpu" or not torch.cuda.is_available():
        raise unsupported("part.source.group.kind", "NCCL needs a GPU, and this worker runs on the CPU")
    return torch.device("cuda:0" if name in ("auto", "cuda") else name)
