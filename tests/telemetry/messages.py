"""Builds what a producer sends."""

import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.tensors import to_tensor
from rolltap.v1.telemetry_pb2 import ActivationBatch, HookTensor, RequestRecord, Segment, Series

TIME = Timestamp(seconds=1_800_000_000, nanos=123_456_789)
HOOK = "resid_post"


def values(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def segment(request_id, start, end, attempt=0, time=TIME):
    return Segment(request_id=request_id, attempt=attempt, request_time=time, start=start, end=end)


def batch(request_id, array, start=0, *, hook=HOOK, layer=0, attempt=0, time=TIME, shard_axis=None, **fields):
    return ActivationBatch(
        model="m",
        segments=[segment(request_id, start, start + len(array), attempt, time)],
        tensors=[HookTensor(hook=hook, layer=layer, tensor=to_tensor(array), shard_axis=shard_axis)],
        **fields,
    )


def record(request_id, positions, *, hook=HOOK, layers=(0,), shared=(), **fields):
    """A request with one output token, whose one series covers [0, positions)."""
    defaults = {
        "model": "m",
        "request_time": TIME,
        "token_ids": to_tensor(np.arange(positions + 1, dtype=np.int32)),
        "prompt_length": positions,
        "series": [Series(hook=hook, layers=layers, end=positions, shared=shared)],
    }
    return RequestRecord(request_id=request_id, **defaults | fields)


def assert_same_bits(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()
