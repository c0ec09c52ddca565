"""Each module runs on the embedded engine, and on a server."""

from contextlib import ExitStack, closing, contextmanager

import clickhouse_connect
import pytest

from rolltap.telemetry.app import serve
from rolltap.telemetry.config import QueryLimits, TelemetryConfig
from tests.support.services import in_process
from tests.telemetry.clickhouse.harness import Replica


@contextmanager
def running(server, folder, limits):
    """`server` is a front, or None. The client has `direct`, a connection that no guard stands before."""
    with ExitStack() as stack:
        if server:
            owner = stack.enter_context(closing(server.client("default")))
            stack.callback(owner.command, f"DROP DATABASE IF EXISTS rolltap {server.on_cluster} SYNC")
        config = TelemetryConfig(port=0, data_dir=folder, clickhouse=server and server.config(), queries=limits)
        store = stack.enter_context(Replica(stack.enter_context(in_process(serve(config))).address))
        embedded = {"interface": "chdb", "path": str(folder / "telemetry" / "clickhouse"), "database": "rolltap"}
        direct = server.client("rolltap") if server else clickhouse_connect.get_client(**embedded)
        store.direct, store.on_cluster = stack.enter_context(closing(direct)), server.on_cluster if server else ""
        yield store


@pytest.fixture(scope="module", params=[pytest.param("embedded", marks=pytest.mark.embedded), "http"])
def store(request, tmp_path_factory):
    limits = getattr(request.module, "LIMITS", QueryLimits())
    server = request.getfixturevalue("session_front") if request.param == "http" else None
    with running(server, tmp_path_factory.mktemp("sql"), limits) as client:
        yield client
