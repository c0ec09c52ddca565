"""The trainer's end of a broadcast. The router is told of each tensor, and the bytes go straight to the workers."""

import ipaddress
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import Any, Literal

from rolltap._wire import errors
from rolltap._wire.channels import MIB
from rolltap._wire.process_groups import GROUP_TIMEOUT, SIZE_KEY, TorchGroup, in_daemon_thread
from rolltap.client._tensors import Tensors, flat_bytes
from rolltap.client._transport import Uploaded
from rolltap.v1 import fleet_pb2 as pb

_KINDS = {"nccl": pb.GROUP_KIND_NCCL, "gloo": pb.GROUP_KIND_GLOO}
_NAME = "rolltap"
_POLL_SECONDS = 0.005
_CAUSE_SECONDS = 10  # how long the router gets to say why a collective call failed
# A collective call takes a round trip through the router, so small tensors share one.
_SMALL_BYTES, _BUCKET_BYTES, _BUCKET_TENSORS = 8 * MIB, 32 * MIB, 256


@dataclass(frozen=True)
class Broadcast:
    """Has `update_weights` send the tensors straight to the workers, over a torch.distributed group of its own."""

    backend: Literal["nccl", "gloo"] = "nccl"
    """NCCL sends from the current CUDA device, which no worker may be on. gloo sends from host memory."""
    host: str = "127.0.0.1"
    """The address of this machine that the workers connect to. The group listens there, with no token or TLS."""
    port: int = 0
    """The port at which the group meets. 0 means any free port."""


def broadcast_requests(source: pb.WeightsSource, tensors: Tensors, settings: Broadcast) -> Iterator[Uploaded]:
    """The requests of an UpdateWeights call, and between them the collective calls."""
    device = _device(settings)
    store, own_address = _open_store(settings)
    source.group.CopyFrom(pb.WeightsGroup(name=_NAME, kind=_KINDS[settings.backend], host=own_address, port=store.port))
    given_up = threading.Event()

    def join() -> None:
        while not store.check([SIZE_KEY]):
            if given_up.wait(_POLL_SECONDS):
                return
        group.join(store, _NAME, 0, int(store.get(SIZE_KEY)), own_address)

    with closing(group := TorchGroup(device)):
        try:
            yield pb.UpdateWeightsRequest(part=pb.WeightsPart(source=source))
            yield from _collective(join)
            for headers, data in _buckets(tensors, device):
                if device.type == "cuda":  # the broadcast runs on another thread's stream
                    import_module("torch").cuda.current_stream(device).synchronize()
                broadcast = pb.WeightsBroadcast(tensors=headers, chunk_bytes=len(data))
                yield pb.UpdateWeightsRequest(part=pb.WeightsPart(broadcast=broadcast))
                yield from _collective(partial(group.broadcast, data, 0))
                del data  # before the next is gathered
            yield pb.UpdateWeightsRequest(part=pb.WeightsPart(end=True))
            yield Future()  # stays in the group until the call ends, since a worker may still be receiving
        finally:
            given_up.set()


def _buckets(tensors: Tensors, device: Any) -> Iterator[tuple[list[pb.WeightsTensor], Any]]:
    """Yields the tensors and the bytes of each collective call. The bytes last only until the next is taken."""
    torch = import_module("torch")
    bucket, filled = torch.empty(_BUCKET_BYTES, dtype=torch.uint8, device=device), 0
    headers: list[pb.WeightsTensor] = []
    for header, tensor in tensors:
        data = flat_bytes(tensor)
        data = data if isinstance(data, torch.Tensor) else torch.tensor(data)
        if 0 < len(data) <= _SMALL_BYTES:
            if filled + len(data) > _BUCKET_BYTES or len(headers) == _BUCKET_TENSORS:
                yield headers, bucket[:filled]
                headers, filled = [], 0
            _copy(data, bucket[filled : filled + len(data)])
            headers.append(header)
            filled += len(data)
        else:
            yield [header], data.to(device)
        del tensor, data  # before the next is gathered
    if headers:
        yield headers, bucket[:filled]


def _copy(data: Any, target: Any) -> None:
    if data.is_cpu and target.is_cpu:  # torch's threads would spin after each copy, for several times its cost
        target.numpy()[:] = data.numpy()
    else:
        target.copy_(data)


def _collective(call: Callable[[], None]) -> Iterator[Uploaded]:
    yield (done := in_daemon_thread(call))
    if failure := done.exception():
        cause = str(failure).strip().partition("\n")[0]
        yield in_daemon_thread(partial(time.sleep, _CAUSE_SECONDS))
        raise errors.error("WORKER_FAILED", f"the broadcast failed: {cause}")


def _device(settings: Broadcast) -> Any:
    if not isinstance(settings, Broadcast):
        raise errors.invalid("broadcast", f"must be a Broadcast, not {type(settings).__name__}")
    if settings.backend not in _KINDS:
        raise errors.invalid("broadcast.backend", f'must be "nccl" or "gloo", not {settings.backend!r}')
    torch = import_module("torch")
    if settings.backend == "gloo":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise errors.invalid("broadcast.backend", 'NCCL needs a GPU, and torch finds none: use "gloo"')
    return torch.device("cuda", torch.cuda.current_device())


def _open_store(settings: Broadcast) -> tuple[Any, str]:
    """Returns the store and its address. It gets a socket from here, because by itself it listens on every address."""
    try:
        family, _, _, _, address = socket.getaddrinfo(settings.host, settings.port, type=socket.SOCK_STREAM)[0]
        if ipaddress.ip_address(address[0]).is_unspecified:
            raise ValueError("the workers could not connect to it")
        listener = socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
    except (OSError, ValueError, TypeError, OverflowError) as failure:
        problem = f"cannot listen on {settings.host!r} at port {settings.port!r}: {failure}"
        raise errors.invalid("broadcast.host", problem) from None
    host, port, *_ = listener.getsockname()
    store = import_module("torch.distributed").TCPStore(
        host, port, is_master=True, timeout=GROUP_TIMEOUT, master_listen_fd=listener.detach(), use_libuv=False
    )
    return store, host
