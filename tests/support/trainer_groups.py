"""The trainer's end of the groups that workers join."""

import socket
from datetime import timedelta

import torch
from torch import distributed
from torch.distributed.distributed_c10d import _new_process_group_helper, _world

from rolltap._wire.process_groups import TorchGroup
from rolltap.v1.fleet_pb2 import GROUP_KIND_VLLM, WeightsGroup
from rolltap.v1.worker_pb2 import JoinGroupRequest
from rolltap.worker.backends.shared.broadcast.vllm_group import NcclGroup

TIMEOUT = timedelta(seconds=120)


def loopback_store():
    listener = socket.create_server(("127.0.0.1", 0))
    return distributed.TCPStore(
        *listener.getsockname(), is_master=True, timeout=TIMEOUT, master_listen_fd=listener.detach(), use_libuv=False
    )


def sglang_group(store, name, size):
    """Rank 0 of a group that torch's own helper makes, as in the trainers that use SGLang."""
    prefixed = distributed.PrefixStore(name, store)
    group, _ = _new_process_group_helper(size, 0, [], "gloo", prefixed, group_name=name, timeout=TIMEOUT)
    # No default group exists to destroy it with, and a later test may use the name again.
    for registry in (_world.pg_map, _world.pg_names, _world.pg_backend_config):
        del registry[group]
    torch._C._distributed_c10d._unregister_process_group(name)
    return group


class GlooForNccl:
    """Stands in for a worker's NCCL communicator. Its id spells the port of a store, where the ranks meet over gloo."""

    def __init__(self, device):
        self.device = device
        self._group = TorchGroup(device)
        self.broadcast, self.close = self._group.broadcast, self._group.close

    @staticmethod
    def unique_id(store):
        return str(store.port).encode().rjust(128)

    def join(self, unique_id, rank, size):
        store = distributed.TCPStore("127.0.0.1", int(unique_id), timeout=TIMEOUT)
        self._group.join(store, "nccl", rank, size, "127.0.0.1")


def packed(tensors, chunk_bytes):
    """The buffers in which vLLM sends tensors. tests/engines/vllm compares the worker's layout with vLLM's own."""
    stream, is_padding = b"", []
    for tensor in tensors:
        data, gap = tensor.detach().contiguous().view(torch.uint8).numpy().tobytes(), -len(stream) % 16
        stream += bytes(gap) + data
        is_padding += [True] * gap + [False] * len(data)
    for start in range(0, len(stream), chunk_bytes):
        end = min(start + chunk_bytes, len(stream))
        while is_padding[end - 1]:
            end -= 1
        yield torch.frombuffer(bytearray(stream[start:end]), dtype=torch.uint8)


def join_worker(worker, kind, device):
    """Makes a group of this process, on `device`, and a `Driver`'s worker. Returns this process's end."""
    settings = WeightsGroup(name="group", kind=kind, rank=1, size=2)
    if kind == GROUP_KIND_VLLM:
        settings.nccl_id, trainer = torch.cuda.nccl.unique_id(), NcclGroup(device)
        arguments = (settings.nccl_id, 0, 2)
    else:
        store, trainer = loopback_store(), TorchGroup(device)
        settings.host, settings.port, arguments = "127.0.0.1", store.port, (store, "group", 0, 2, "127.0.0.1")
    joining = worker.stub.JoinGroup.future(JoinGroupRequest(group=settings))
    trainer.join(*arguments)
    joining.result()
    return trainer


def broadcast_to(worker, trainer, state, count=None):
    """Announces the float32 tensors of `state`, and broadcasts the first `count`. Returns the worker's update."""
    headers = [{"name": name, "dtype": "DATA_TYPE_FLOAT32", "shape": value.shape} for name, value in state.items()]
    broadcast = {"group": "group", "tensors": headers}
    update = worker.stage([{"source": {"version": "new"}}, {"broadcast": broadcast}, {"end": True}])
    for value in list(state.values())[:count]:
        trainer.broadcast(value.to(trainer.device).flatten().view(torch.uint8), 0)
    return update
