"""Takes the arrays of probes and edits out of a caller's message, so that the router copies only references to them."""

import asyncio
import math
from collections.abc import Iterable, Sequence

from rolltap._wire import edits as edit_checks
from rolltap._wire import readouts as readout_checks
from rolltap._wire.codec.writes import Encoded
from rolltap._wire.shared_tensors import NONE_KEPT, Kept, arrays_in, reference
from rolltap._wire.tensors import from_tensor
from rolltap.v1.generation_pb2 import Ablate, Edit, Readout, SharedTensor, Steer
from rolltap.v1.telemetry_pb2 import RequestRecord
from rolltap.v1.tensor_pb2 import Tensor

# Up to this many values, checking and hashing them costs less than a thread.
_INLINE_VALUES = 1 << 15


async def take_arrays(readouts: Sequence[Readout], edits: Sequence[Edit]) -> Kept:
    """Checks the messages, leaves a reference in place of each array, and returns the arrays."""
    if not (readouts or edits):
        return NONE_KEPT
    if len(readouts) + len(edits) <= readout_checks.MAX_READOUTS:
        sizes = (abs(math.prod(array.tensor.shape[:2])) for _, array in arrays_in(readouts, edits))
        if sum(sizes) <= _INLINE_VALUES:
            return _take(readouts, edits)
    return await asyncio.to_thread(_take, readouts, edits)


def _take(readouts: Sequence[Readout], edits: Sequence[Edit]) -> Kept:
    readout_checks.check(readouts)
    edit_checks.check(edits)
    taken = {}
    for _, array in arrays_in(readouts, edits):
        values = from_tensor(array.tensor)
        array.CopyFrom(reference(array))
        taken[array.digest] = values
    return taken


def digests_in(readouts: Iterable[Readout], edits: Iterable[Edit]) -> set[bytes]:
    return {array.digest for _, array in arrays_in(readouts, edits)}


def as_record_field(edits: Iterable[Edit], arrays: Kept) -> Encoded:
    """Encodes a RequestRecord that has only these edits, with each array's data beside its digest.

    It copies no array, so the records of any number of rollouts share them while they wait to be sent.
    """
    parts = (_with_data(edit, arrays).inside(RequestRecord(), RequestRecord.EDITS_FIELD_NUMBER) for edit in edits)
    return Encoded.merged(*parts)


def _with_data(edit: Edit, arrays: Kept) -> Encoded:
    if not (named := next(arrays_in((), [edit]), None)):
        return Encoded.of(edit)
    data = arrays[named[1].digest].data.cast("B")
    tensor = Encoded([data], len(data)).inside(Tensor(), Tensor.DATA_FIELD_NUMBER)
    array = tensor.inside(SharedTensor(), SharedTensor.TENSOR_FIELD_NUMBER)
    if edit.HasField("steer"):
        return array.inside(Steer(), Steer.VECTOR_FIELD_NUMBER).inside(edit, Edit.STEER_FIELD_NUMBER)
    return array.inside(Ablate(), Ablate.DIRECTION_FIELD_NUMBER).inside(edit, Edit.ABLATE_FIELD_NUMBER)
