"""Tracks the arrays that a worker keeps for one Serve stream, so that each is sent once."""

from collections import OrderedDict

from rolltap._wire.shared_tensors import MAX_KEPT_BYTES, Kept
from rolltap._wire.tensors import to_tensor
from rolltap.v1.worker_pb2 import ServeRequest

# A request names at most 320 arrays and 50 MiB, so those of one request never push each other out.
MAX_KEPT_ARRAYS = 1024


class KeptArrays:
    """Make one for each stream, and call it in the order in which messages are written."""

    def __init__(self) -> None:
        self._sizes: OrderedDict[bytes, int] = OrderedDict()  # by digest, least recently used first
        self._nbytes = 0

    def use(self, arrays: Kept) -> Kept:
        """Notes that a submission needs these arrays, and returns those that the worker lacks."""
        for digest in arrays.keys() & self._sizes.keys():
            self._sizes.move_to_end(digest)
        return {digest: array for digest, array in arrays.items() if digest not in self._sizes}

    def send(self, arrays: Kept, message: ServeRequest) -> None:
        """Adds the arrays to `message`, and drops old ones to make room.

        The message must have no submissions yet, since a worker drops arrays before it takes those.
        """
        for digest, array in arrays.items():
            message.keep_tensors.add(tensor=to_tensor(array), digest=digest)
            self._sizes[digest] = array.nbytes
            self._nbytes += array.nbytes
        while self._nbytes > MAX_KEPT_BYTES or len(self._sizes) > MAX_KEPT_ARRAYS:
            digest, size = self._sizes.popitem(last=False)
            message.drop_tensors.append(digest)
            self._nbytes -= size
