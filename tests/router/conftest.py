from contextlib import ExitStack

import pytest

from rolltap.client import Client
from tests.router.probing import Inbox, ProbingWorker
from tests.support.canned import CannedWorker, router
from tests.support.services import in_process


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def canned(stack, tiny_llama):
    """Starts a canned worker."""

    def start(model=tiny_llama, port=0, **settings):
        return stack.enter_context(in_process(CannedWorker(model, **settings).listening(port)))

    return start


@pytest.fixture
def probing(stack, tiny_llama):
    """Starts a canned worker that takes readouts and edits."""
    return lambda port=0, **settings: stack.enter_context(
        in_process(ProbingWorker(tiny_llama, **settings).listening(port))
    )


@pytest.fixture
def inbox(stack):
    return stack.enter_context(in_process(Inbox().listening()))


@pytest.fixture
def connect(stack):
    """Starts a router in front of workers, and returns a client with the router's `address`."""

    def start(*workers, **settings):
        address = stack.enter_context(router(*workers, **settings))
        client = stack.enter_context(Client(address, retry_seconds=1))
        client.address = address
        return client

    return start
