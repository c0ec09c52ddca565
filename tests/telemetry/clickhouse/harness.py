"""A replica of the service in this process, and data that tests of deletion share."""

from contextlib import contextmanager

import grpc

from rolltap._wire import errors
from rolltap.client import TelemetryClient
from rolltap.telemetry.app import serve
from rolltap.telemetry.config import TelemetryConfig
from rolltap.v1.telemetry_pb2 import SharedRows, WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.services import in_process
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, batch, record, segment, values

SHARED = values(4, 8)
PATH = values(16, 8, seed=2)


class Replica(TelemetryClient):
    def __init__(self, address):
        super().__init__(address, retry_seconds=0)
        self.address = address

    def write(self, *batches, **fields):
        with grpc.insecure_channel(self.address) as channel:
            try:
                TelemetryServiceStub(channel).Write(WriteRequest(batches=batches, **fields))
            except grpc.RpcError as failure:
                raise errors.from_rpc(failure, self.address) from None

    def write_pair(self, owner, sharer, time=TIME, sharer_time=TIME):
        """`sharer` points to the first 4 positions of layer 0 of `owner`, whose first attempt ends at 2."""
        lost = SHARED.copy()
        lost[2:] = -1
        self.write(
            batch(owner, lost, time=time),
            batch(owner, SHARED[2:], 2, attempt=1, time=time),
            batch(owner, values(2, 8, seed=1), 4, attempt=1, time=time),
            batch(owner, SHARED, layer=1, time=time),
            batch(owner, SHARED, hook="z", time=time),
            records=[
                record(owner, 6, attempt_ends=[2], workers=["a", "b"], request_time=time),
                record(sharer, 4, shared=[SharedRows(request_id=owner, end=4)], request_time=sharer_time),
            ],
            drops=[segment(owner, 5, 6, time=time)],
        )

    def write_turns(self, session, times):
        """Turn n holds rows 2n and 2n + 1 of PATH, and points to the rest through links. Returns the turns' ids."""
        ids = [f"{session}{turn}" for turn in range(len(times))]
        for turn, (name, time) in enumerate(zip(ids, times, strict=True)):
            start, link = 2 * turn, {"session_id": session, "request_id": name, "request_time": time}
            shared = [SharedRows(request_id=ids[turn - 1], end=start)] if turn else []
            self.write(
                batch(name, PATH[start : start + 2], start, time=time),
                batch(name, PATH[start : start + 2], start, hook="z", time=time),
                records=[record(name, start + 2, shared=shared, session_id=session, request_time=time)],
                links=[{**link, "start": start, "previous_request_id": ids[turn - 1]}] if turn else [],
            )
        return ids

    def assert_shares(self, sharer):
        assert_same_bits(self.read(sharer, HOOK, 0), SHARED)


@contextmanager
def service(server, **settings):
    config = TelemetryConfig(port=0, clickhouse=server, **settings)
    with in_process(serve(config)) as running, Replica(running.address) as replica:
        yield replica


def stored_ids(sql):
    tables = ("requests", "activations", "drops", "deletions", "links")
    found = {table: {row[0] for row in sql.query(f"SELECT request_id FROM {table}").result_rows} for table in tables}
    return {table: ids for table, ids in found.items() if ids}
