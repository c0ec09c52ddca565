"""The arrays of probes and edits that the worker holds for one router's stream."""

from collections import Counter
from collections.abc import Iterable

from rolltap._wire import shared_tensors
from rolltap._wire.channels import MIB
from rolltap._wire.errors import invalid
from rolltap._wire.shared_tensors import MAX_KEPT_BYTES, SharedArray, SharedArrays
from rolltap.serving.process.memory_budget import Account
from rolltap.v1.generation_pb2 import SharedTensor
from rolltap.v1.worker_pb2 import Submission

# About what an array takes in the memory budget beside its values.
_ENTRY_BYTES = 512


class KeptArrays:
    """An array counts in the memory budget for as long as the stream keeps it, or a live rollout uses it."""

    def __init__(self, account: Account) -> None:
        self._account = account
        self._arrays: dict[bytes, SharedArray] = {}
        self._nbytes = 0
        self._used: dict[int, list[SharedArray]] = {}  # by the key of a live rollout
        self._holders: Counter[int] = Counter()  # by `id`, since an array that is sent again is a second copy

    def drop(self, digests: Iterable[bytes]) -> None:
        """Ignores a digest that is not kept."""
        for digest in digests:
            if array := self._arrays.pop(digest, None):
                self._nbytes -= array.values.nbytes
                self._release(array)

    def keep(self, tensors: Iterable[SharedTensor]) -> None:
        """Raises RolltapError for a bad array, or past the limit."""
        for index, tensor in enumerate(tensors):
            field = f"keep_tensors[{index}]"
            array = SharedArray(shared_tensors.digest(tensor.tensor), shared_tensors.read(tensor, field))
            if not array.values.size:
                raise invalid(field, "it has no values")
            if tensor.digest not in (b"", array.digest):
                raise invalid(f"{field}.digest", "is not the digest of its tensor")
            if array.digest in self._arrays:
                continue
            if self._nbytes + array.values.nbytes > MAX_KEPT_BYTES:
                raise invalid(field, f"a stream may have the worker keep at most {MAX_KEPT_BYTES // MIB} MiB")
            self._arrays[array.digest] = array
            self._nbytes += array.values.nbytes
            self._hold(array)

    def named_in(self, submission: Submission) -> dict[bytes, SharedArray]:
        """The kept arrays that the submission names. Where it gives only a digest, this fills in the shape."""
        found = {}
        for _, tensor in shared_tensors.arrays_in(submission.outputs.readouts, submission.edits):
            if array := self._arrays.get(tensor.digest):
                found[array.digest] = array
                if not tensor.HasField("tensor"):
                    tensor.tensor.shape.extend(array.values.shape)
        return found

    def use(self, keys: Iterable[int], arrays: SharedArrays) -> None:
        """Notes that these rollouts need the arrays, until `finish`."""
        for key in keys:
            self._used[key] = [*arrays.values()]
            for array in arrays.values():
                self._hold(array)

    def finish(self, key: int) -> None:
        for array in self._used.pop(key, ()):
            self._release(array)

    def close(self) -> None:
        self._arrays.clear()
        self._used.clear()
        self._account.close()

    def _hold(self, array: SharedArray) -> None:
        self._holders[id(array)] += 1
        if self._holders[id(array)] == 1:
            self._account.charge(array.values.nbytes + _ENTRY_BYTES)

    def _release(self, array: SharedArray) -> None:
        self._holders[id(array)] -= 1
        if not self._holders[id(array)]:
            del self._holders[id(array)]
            self._account.release(array.values.nbytes + _ENTRY_BYTES)
