"""The service runs in this process, so that tests can also look at its tables. chdb allows one folder a process.

With `--clickhouse KIND` the service uses real servers in place of the embedded engine.
"""

import uuid
from contextlib import ExitStack, closing

import clickhouse_connect
import grpc
import pytest

from rolltap._wire import errors
from rolltap.client import TelemetryClient
from rolltap.telemetry.app import serve
from rolltap.telemetry.config import TelemetryConfig
from rolltap.v1.telemetry_pb2 import WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.support import clickhouse_servers as servers
from tests.support.clickhouse import front_of
from tests.support.services import in_process


@pytest.fixture(scope="session")
def session_front(pytestconfig, tmp_path_factory):
    """The servers that --clickhouse names, or else the newest. The cluster has two shards of two replicas."""
    kind, folder = pytestconfig.getoption("clickhouse"), tmp_path_factory.mktemp("servers")
    with ExitStack() as stack:
        if kind == "cluster":
            shards = stack.enter_context(servers.cluster(folder, shards=2, replicas=2))
            yield stack.enter_context(front_of([node for shard in shards for node in shard], servers.CLUSTER))
        else:
            start = servers.pinned_server if kind == "pinned" else servers.newest_server
            yield stack.enter_context(front_of([stack.enter_context(start(folder))]))


@pytest.fixture(scope="session")
def chosen_front(request):
    """None without --clickhouse."""
    return request.config.getoption("clickhouse") and request.getfixturevalue("session_front")


@pytest.fixture(scope="session")
def config(tmp_path_factory, chosen_front):
    folder, server = tmp_path_factory.mktemp("it's a störe"), chosen_front and chosen_front.config("shared")
    return TelemetryConfig(port=0, data_dir=folder, clickhouse=server, max_queued_mb=32, max_reads=4)


@pytest.fixture(scope="module")
def address(config):
    with in_process(serve(config)) as server:
        yield server.address


@pytest.fixture(scope="module")
def sql(address, config, chosen_front):
    embedded = {"interface": "chdb", "path": str(config.data_dir / "telemetry" / "clickhouse"), "database": "rolltap"}
    with closing(
        chosen_front.client("shared") if chosen_front else clickhouse_connect.get_client(**embedded)
    ) as client:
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
