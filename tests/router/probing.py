"""A canned worker that takes readouts and edits, and a stand-in telemetry service that keeps what it is sent."""

from contextlib import asynccontextmanager

import numpy as np

from rolltap._wire.shared_tensors import arrays_in
from rolltap._wire.tensors import from_tensor
from rolltap.client import Readout, Steer
from rolltap.serving.server import listen
from rolltap.v1 import telemetry_pb2
from rolltap.worker.backends.shared.requests import FIELDS
from tests.support.canned import CannedWorker
from tests.support.services import eventually


def probe(name="p", weight=(2, 0)):
    return Readout(name, "resid_post", 1, weight=weight)


def steer(value=1, **window):
    return Steer("resid_post", 1, vector=[value, 0], **window)


class ProbingWorker(CannedWorker):
    """A token's entropy is its id, and a probe gives the id times its weight's first column."""

    def __init__(self, model, **settings):
        hooks = [{"name": "resid_post", "layers": range(3)}]
        super().__init__(model, **{"probe_hooks": hooks, "edit_hooks": hooks, "fields": FIELDS, **settings})
        self.sent = []  # every array that it was asked to keep
        self.most_kept = 0
        self.unknown = 0  # how many references named an array that their stream did not keep
        self.tamper = self._with_readouts
        self._values = {}

    async def _read(self, requests, replies, tasks):
        async def noted():
            kept = set()
            async for request in requests:
                kept = kept.difference(request.drop_tensors).union(each.digest for each in request.keep_tensors)
                self._values |= {each.digest: from_tensor(each.tensor) for each in request.keep_tensors}
                self.sent += [self._values[each.digest] for each in request.keep_tensors]
                self.most_kept = max(self.most_kept, len(kept))
                for submission in request.submissions:
                    for _, array in arrays_in(submission.outputs.readouts, submission.edits):
                        self.unknown += array.digest not in kept or bool(array.tensor.data)
                yield request

        await super()._read(noted(), replies, tasks)

    def _with_readouts(self, submission, arrays):
        ids = arrays["token_ids"].astype(np.float32)
        for readout in submission.outputs.readouts:
            weight = self._values.get(readout.probe.weight.digest, np.ones(1, np.float32))
            arrays[f"readout/{readout.name}"] = np.multiply.outer(ids, weight[..., 0])
        return arrays


class Inbox:
    def __init__(self):
        self.records, self.scores = {}, []

    @asynccontextmanager
    async def listening(self, port=0):
        service = telemetry_pb2.DESCRIPTOR.services_by_name["TelemetryService"]
        async with listen("127.0.0.1", port, {service: self}) as server:
            self.address = server.address
            yield self

    def record(self, request_id):
        eventually(lambda: request_id in self.records)
        return self.records[request_id]

    async def write(self, request, context):
        self.records |= {record.request_id: record for record in request.records}
        self.scores += request.session_scores
        return telemetry_pb2.WriteResponse()

    async def check_sharing(self, request, context):
        return telemetry_pb2.CheckSharingResponse(shareable=True)

    def __getattr__(self, other_rpc):
        return self.write
