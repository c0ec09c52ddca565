"""The service on a server. Each test has a database of its own."""

from contextlib import closing

import pytest

from rolltap.telemetry.clickhouse.remote import open_server
from rolltap.telemetry.config import ServerConfig
from tests.support.clickhouse import front
from tests.telemetry.clickhouse.harness import service


@pytest.fixture(scope="module")
def module_front(tmp_path_factory):
    with front(tmp_path_factory.mktemp("front")) as server:
        yield server


@pytest.fixture
def server(module_front):
    before = module_front.down, module_front.refuse, module_front.password
    yield module_front
    module_front.down, module_front.refuse, module_front.password = before


@pytest.fixture
def database(name):
    return f"db_{name}"


@pytest.fixture
def replica(server, database):
    with service(server.url(database)) as running:
        yield running


@pytest.fixture
def sql(server, database, replica):
    with closing(server.client(database)) as client:
        yield client


@pytest.fixture
def store(server, database):
    with open_server(ServerConfig(server.url(database))) as opened:
        yield opened
