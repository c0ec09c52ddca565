"""Writes scores, such as rewards, to the telemetry service."""

import logging
import time
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from rolltap._wire.errors import converting, invalid
from rolltap._wire.ids import new_id
from rolltap._wire.scores import check_scores
from rolltap._wire.tensors import Array, to_tensor
from rolltap.client._blocking import finish
from rolltap.client._options import set_fields
from rolltap.client._transport import Transport
from rolltap.v1.telemetry_pb2 import WriteScoresRequest, WriteScoresResponse

log = logging.getLogger(__name__)

IDS_PER_CALL = 10_000


def write_scores(
    transport: Transport,
    request_ids: Iterable[str] | str,
    scores: Mapping[str, Any],
    wait: float,
    timeout: float | None,
) -> list[str]:
    """Checks all the scores before it sends any. Returns the ids that have no record."""
    arrays = {name: _numbers(values, f"scores[{name!r}]") for name, values in scores.items()}
    if isinstance(request_ids, str):
        if any(values.size != 1 for values in arrays.values()):
            raise invalid("request_ids", "is one string, but there are several values; give a list of ids")
        request_ids, arrays = [request_ids], {name: values.reshape(1) for name, values in arrays.items()}
    with converting("request_ids"):
        if isinstance(request_ids, set | frozenset):
            raise TypeError("a set has no order to match the values by; give a list")
        ids = list(request_ids)
        if others := [each for each in ids if not isinstance(each, str)]:
            raise TypeError(f"an id is text, such as rollout.request_id, and not a {type(others[0]).__name__}")
        check_scores(ids, arrays)

    unrecorded: list[str] = []
    for start in range(0, len(ids), IDS_PER_CALL):
        part, began = slice(start, start + IDS_PER_CALL), time.monotonic()
        tensors = {name: to_tensor(values[part]) for name, values in arrays.items()}
        request = WriteScoresRequest(request_ids=ids[part], scores=tensors, idempotency_key=new_id())
        set_fields(request, wait_seconds=wait)
        reply = finish(transport.call_retrying("TelemetryService/WriteScores", request, WriteScoresResponse, timeout))
        unrecorded += (ids[start + index] for index in reply.unrecorded)
        if reply.unrecorded:
            wait = max(0, request.wait_seconds - (time.monotonic() - began))
    if unrecorded:
        log.warning(
            "%d of the %d annotated requests have no record, such as %r. Their scores count once a record arrives. "
            "Check the ids, and that the rollouts had labels or a capture: others are not recorded.",
            *(len(unrecorded), len(ids), unrecorded[0]),
        )
    return unrecorded


def _numbers(values: Any, field: str) -> Array:
    with converting(field):
        array = np.asarray(_without_torch(values))
        if array.size and not np.can_cast(array.dtype, np.float64, "same_kind"):
            raise TypeError("must be numbers or bools, with no None or text among them")
        return array.astype(np.float64)


def _without_torch(values: Any) -> Any:
    """NumPy cannot read a tensor that has a gradient, is on another device, or is bfloat16."""
    if hasattr(values, "detach"):
        return values.tolist()
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Mapping | set | frozenset | np.ndarray):
        return [each.tolist() if hasattr(each, "detach") else each for each in values]
    return values
