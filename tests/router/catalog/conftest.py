import pytest

from rolltap.router.config import OtherModel
from tests.support.templates import template_path


@pytest.fixture(autouse=True)
def no_wait_for_replicas(monkeypatch):
    monkeypatch.setattr("rolltap.router.catalog.catalog.SPREAD_SECONDS", 0)


@pytest.fixture
def saying(canned):
    """Starts a worker that says one token and then ends its turn, so that a reply shows which worker made it."""

    def start(token, **settings):
        worker = canned(**settings)
        worker.script = lambda *_: [token, 2]
        return worker

    return start


@pytest.fixture
def policy(saying):
    return saying(10)


@pytest.fixture
def teacher(saying):
    return saying(20)


@pytest.fixture
def both(connect, policy, teacher, tmp_path):
    """Starts a router whose flags name both models. Routers that it starts share a store."""
    template = template_path("qwen3")
    others = {"teacher": OtherModel((teacher.url,), chat_template=template)}
    settings = {"other_models": others, "chat_template": template, "http_port": 0, "data_dir": tmp_path}
    return lambda **more: connect(policy, **settings | more)
