"""A group as vLLM's trainers make it: a bare NCCL communicator, which torch.distributed cannot join."""

import ctypes
import pickletools
import threading
import time
from functools import cache
from typing import Any

import torch

from rolltap._wire.process_groups import GROUP_TIMEOUT, in_daemon_thread

_ID_BYTES = 128
_ID_KEY = "broadcast_from/0/0"  # the first object that rank 0 of vLLM's StatelessProcessGroup shares
_UINT8, _FLOAT32, _SUM = 1, 7, 0  # from nccl.h
_POLL_SECONDS = 0.001


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_byte * _ID_BYTES),)


def published_id(store: Any) -> bytes:
    """Waits for the communicator's id in the trainer's store. It is a pickle, which is searched and never loaded."""
    values = (value for _, value, _ in pickletools.genops(store.get(_ID_KEY)))
    if found := next((value for value in values if isinstance(value, bytes) and len(value) == _ID_BYTES), None):
        return found
    raise ValueError("the trainer's store holds no NCCL id")


class NcclGroup:
    """One rank of a communicator. Only `close` does not block."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._communicator = ctypes.c_void_p()
        self._stream: Any = None
        self._closed = False
        self._in_use = threading.Lock()

    def join(self, unique_id: bytes, rank: int, size: int) -> None:
        with self._in_use, torch.cuda.device(self.device):
            self._stream = torch.cuda.Stream(self.device)
            probe = torch.zeros(1, device=self.device)
            _call("CommInitRank", ctypes.byref(self._communicator), size, _UniqueId.from_buffer_copy(unique_id), rank)
            self._run("AllReduce", probe, _FLOAT32, _SUM)  # vLLM's ranks all begin with this call

    def broadcast(self, data: torch.Tensor, root: int) -> None:
        with self._in_use, torch.cuda.device(self.device):
            self._run("Broadcast", data, _UINT8, root)

    def close(self) -> None:
        self._closed = True
        in_daemon_thread(self._abort)

    def _run(self, collective: str, data: torch.Tensor, dtype: int, argument: int) -> None:
        """Runs a collective in place. NCCL has no timeout, so this polls for its end."""
        place, stream = ctypes.c_void_p(data.data_ptr()), ctypes.c_void_p(self._stream.cuda_stream)
        self._stream.wait_stream(torch.cuda.current_stream())  # the memory's last user may not have finished
        _call(collective, place, place, ctypes.c_size_t(data.numel()), dtype, argument, self._communicator, stream)
        data.record_stream(self._stream)
        deadline, status = time.monotonic() + GROUP_TIMEOUT.total_seconds(), ctypes.c_int()
        while not self._stream.query():
            _call("CommGetAsyncError", self._communicator, ctypes.byref(status))
            _check(status.value)
            if self._closed or time.monotonic() > deadline:
                raise RuntimeError("the group's other ranks did not take part in time")
            time.sleep(_POLL_SECONDS)

    def _abort(self) -> None:
        with self._in_use, torch.cuda.device(self.device):
            communicator, self._communicator = self._communicator, ctypes.c_void_p()
            if communicator:
                _call("CommAbort", communicator)


@cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL("libnccl.so.2")  # the copy that torch has loaded
    library.ncclGetErrorString.restype = ctypes.c_char_p
    return library


def _call(name: str, *arguments: object) -> None:
    _check(getattr(_library(), f"nccl{name}")(*arguments))


def _check(status: int) -> None:
    if status:
        raise RuntimeError(f"NCCL failed: {_library().ncclGetErrorString(status).decode()}")
