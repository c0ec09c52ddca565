from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import pytest
from aiohttp import web

from rolltap.serving.auth.access import Access
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.serving.auth.secured import ADMIN, CLIENT, NAME, flags
from tests.support.canned import router
from tests.support.certificates import Authority
from tests.support.services import in_process, process


@pytest.fixture(scope="session")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture(scope="session")
def access(authority):
    """Everything on."""
    own = authority.issue(NAME)
    return Access(CLIENT, ADMIN, own.cert, own.key, own.ca, NAME, own.ca)


@pytest.fixture(scope="session")
def tls(authority):
    """A client's."""
    return replace(authority.issue("trainer.test"), server_name=NAME)


@pytest.fixture(scope="session")
def secured(access, tiny_llama, tmp_path_factory):
    """The addresses of all three services, and the router's aiohttp app."""
    with ExitStack() as stack:
        store = stack.enter_context(process("telemetry", "--data-dir", tmp_path_factory.mktemp("data"), *flags(access)))
        config = WorkerConfig(tiny_llama, port=0, device="cpu", kv_cache_mb=8, telemetry=store.address, access=access)
        worker = stack.enter_context(in_process(serve(config))).address
        with patch.object(web, "AppRunner", wraps=web.AppRunner) as runner:
            settings = {"http_port": 0, "telemetry": store.address, "access": access, "health_interval": 1}
            front = stack.enter_context(router(f"grpc://{worker}", **settings))
        app = runner.call_args.args[0]
        yield SimpleNamespace(router=front, http=front.http, worker=worker, telemetry=store.address, app=app)
