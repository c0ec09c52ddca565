"""The service runs in this process, so that tests can also look at its tables. chdb allows one folder a process."""

import uuid
from contextlib import closing

import clickhouse_connect
import grpc
import pytest

from rolltap._wire import errors
from rolltap.client import TelemetryClient
from rolltap.telemetry.app import serve
from rolltap.telemetry.config import TelemetryConfig
from rolltap.v1.telemetry_pb2 import WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support.services import in_process


@pytest.fixture(scope="session")
def config(tmp_path_factory):
    return TelemetryConfig(port=0, data_dir=tmp_path_factory.mktemp("it's a störe"), max_queued_mb=32, max_reads=4)


@pytest.fixture(scope="module")
def address(config):
    with in_process(serve(config)) as server:
        yield server.address


@pytest.fixture(scope="module")
def sql(address, config):
    path = str(config.data_dir / "telemetry" / "clickhouse")
    with closing(clickhouse_connect.get_client(interface="chdb", path=path, database="rolltap")) as client:
        yield client


@pytest.fixture(scope="module")
def store(address):
    with TelemetryClient(address, retry_seconds=0) as client:
        yield client


@pytest.fixture(scope="module")
def stub(address):
    """With gRPC's default limits."""
    with grpc.insecure_channel(address) as channel:
        yield TelemetryServiceStub(channel)


@pytest.fixture(scope="module")
def write(stub, address):
    def send(*batches, records=()):
        try:
            stub.Write(WriteRequest(batches=batches, records=records))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, address) from None

    return send


@pytest.fixture
def name():
    """A new request id."""
    return uuid.uuid4().hex
