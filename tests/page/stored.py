"""Requests written straight to the telemetry service, so that a test chooses every value and every gap."""

import time
import uuid

import grpc
import numpy as np
from google.protobuf.timestamp_pb2 import Timestamp

from rolltap._wire.tensors import to_tensor
from rolltap.client import TelemetryClient
from rolltap.page import document
from rolltap.page.source import Source
from rolltap.v1 import telemetry_pb2 as pb
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub

# A token for each byte, and then two longer ones.
HOSTILE = '</script><!--<script><img src=x onerror="window.hacked=1">$data'
TOKEN_BYTES = [*(bytes([byte]) for byte in range(256)), HOSTILE.encode(), b" word"]


class Stored:
    def __init__(self, address, prompt, output, logprobs=None, request_id=None, **fields):
        self.address, self.id = address, request_id or uuid.uuid4().hex
        self.began = Timestamp(seconds=int(time.time()))
        self.write = pb.WriteRequest()
        self.record = self.write.records.add(
            request_id=self.id,
            request_time=self.began,
            prompt_length=len(prompt),
            token_ids=to_tensor(np.array([*prompt, *output], np.int32)),
            logprobs=None if logprobs is None else to_tensor(np.array(logprobs, np.float32)),
            **{"model": "/no/such/model", **fields},
        )

    def series(self, hook, layer, rows, start=0, parts=None, recomputed=(), attention=0):
        """`rows` begin at `start`. Only the positions in `parts` are stored."""
        end = start + len(rows)
        self.record.series.add(hook=hook, layers=[] if layer is None else [layer], start=start, end=end)
        for part in parts or [range(start, end)]:
            segment = self._segment(part, recomputed=part in recomputed, key_start=start if attention else 0)
            tensor = to_tensor(np.ascontiguousarray(rows[part.start - start : part.stop - start]))
            tensors = [pb.HookTensor(hook=hook, layer=layer, tensor=tensor, attention=attention)]
            self.write.batches.add(model=self.record.model, segments=[segment], tensors=tensors)
        return self

    def drop(self, part):
        self.write.drops.append(self._segment(part))
        return self

    def send(self):
        with grpc.insecure_channel(self.address) as channel:
            TelemetryServiceStub(channel).Write(self.write)
        return self

    def _segment(self, part, **fields):
        return pb.Segment(request_id=self.id, request_time=self.began, start=part.start, end=part.stop, **fields)

    def gather(self, **options):
        return gather(self.address, self.id, **options)


def gather(address, request_id, start=None, end=None, token_bytes=TOKEN_BYTES, audit=None, wait=0):
    with TelemetryClient(address) as store:
        record = store.request(request_id, wait=wait)
        source = Source(store, document.choose_window(record, start, end), time.monotonic() + wait)
        return document.gather(source, record, token_bytes, audit)


def audit_of(request_id, **fields):
    clean = {"first_layer": None, "first_hook": None, "first_position": None, "expert_flip_share": None}
    clean |= {"logprob_gaps": [], "remarks": []}
    return {"request_id": request_id, "max_logprob_gap": 0.0, "kl": 0.0, "verdict": "Clean.", **clean, **fields}
