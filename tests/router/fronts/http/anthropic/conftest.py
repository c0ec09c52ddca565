from contextlib import ExitStack

import anthropic
import httpx2
import pytest

from rolltap.client import Client
from rolltap.serving.auth.access import Access
from tests.router.fronts.http.anthropic.harness import CONTEXT, tokens
from tests.support.canned import CannedWorker, router
from tests.support.services import in_process
from tests.support.templates import template_path


@pytest.fixture(scope="module")
def lasting():
    with ExitStack() as stack:
        yield stack


@pytest.fixture(scope="module")
def shared_worker(lasting, tiny_llama):
    return lasting.enter_context(in_process(CannedWorker(tiny_llama, context_length=CONTEXT).listening()))


@pytest.fixture
def worker(shared_worker):
    """It says `worker.says`, as far as the context has room."""
    worker = shared_worker
    worker.says, worker.held, worker.cached_tokens = "Fine.<|im_end|>", False, 0
    worker.tamper = lambda _, arrays: arrays
    worker.script = lambda submission, _: tokens(worker.says)[: CONTEXT - submission.prompt_token_ids.shape[0]]
    worker.submissions.clear()
    return worker


@pytest.fixture(scope="module")
def client_for(lasting, shared_worker):
    """Gives the gRPC client of a template's router. Its `agent(session)` is Anthropic's client."""
    clients = {}

    def start(template):
        settings = {"chat_template": template_path(template), "http_port": 0, "access": Access("key", "admin")}
        address = lasting.enter_context(router(shared_worker, **settings))
        client = lasting.enter_context(Client(address, token="admin", retry_seconds=1))
        http = lasting.enter_context(httpx2.Client(trust_env=False, timeout=60))

        def agent(session=None, **options):
            url = f"http://{address.http}" + (f"/sessions/{session.id}" if session else "")
            return anthropic.Anthropic(
                base_url=url, http_client=http, **{"api_key": "key", "max_retries": 0, **options}
            )

        client.agent = agent
        return client

    return lambda template: clients.get(template) or clients.setdefault(template, start(template))


@pytest.fixture
def client(client_for, worker):
    return client_for("qwen3")


@pytest.fixture
def agent(client):
    return client.agent()
