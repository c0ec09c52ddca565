"""Each module runs on the embedded engine, and through the HTTP client."""

from contextlib import ExitStack, closing, contextmanager

import clickhouse_connect
import pytest

from rolltap.telemetry.app import serve
from rolltap.telemetry.config import QueryLimits, ServerConfig, TelemetryConfig
from tests.support.clickhouse import front
from tests.support.services import in_process
from tests.telemetry.clickhouse.harness import Replica


@contextmanager
def running(kind, folder, limits):
    """The client has `direct`, a connection to its database that no guard stands before."""
    with ExitStack() as stack:
        server = stack.enter_context(front(folder)) if kind == "http" else None
        config = TelemetryConfig(
            port=0, data_dir=folder, clickhouse=server and ServerConfig(server.url()), queries=limits
        )
        store = stack.enter_context(Replica(stack.enter_context(in_process(serve(config))).address))
        path = folder / "engine" if server else folder / "telemetry" / "clickhouse"
        direct = clickhouse_connect.get_client(interface="chdb", path=str(path), database="rolltap")
        store.direct = stack.enter_context(closing(direct))
        yield store


@pytest.fixture(scope="module", params=["embedded", "http"])
def store(request, tmp_path_factory):
    limits = getattr(request.module, "LIMITS", QueryLimits())
    with running(request.param, tmp_path_factory.mktemp("sql"), limits) as client:
        yield client
