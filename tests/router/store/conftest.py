from pathlib import Path

import pytest
import redis

from rolltap.router.store import open_store
from tests.support.services import in_process
from tests.support.valkey import emptied


@pytest.fixture(params=["sqlite", "valkey"])
def url(request):
    # Database 15 is this folder's own.
    return emptied(request.getfixturevalue("valkey_url") + "/15") if request.param == "valkey" else None


@pytest.fixture
def replica(stack, tmp_path, url):
    """Opens the store once more, as another router would."""
    return lambda ttl=600: stack.enter_context(in_process(open_store(tmp_path, url, ttl)))


@pytest.fixture
def store(replica):
    return replica()


@pytest.fixture
def other(replica):
    return replica()


@pytest.fixture
def files(tmp_path):
    return lambda: sorted(tmp_path.glob("sessions/parts-*/*/*"))


@pytest.fixture
def valkey_folder(url):
    if url is not None:
        with redis.Redis.from_url(url) as client:
            return Path(client.config_get("dir")["dir"])
