import pytest

from tests.router.sessions.script import TOKENIZER
from tests.support.models import spell
from tests.support.templates import template_path


@pytest.fixture
def worker(canned):
    """It says `worker.says`, where "{}" is the sample's index."""
    worker = canned(hooks=["resid_post"])
    worker.says = "Fine.<|im_end|>"
    worker.script = lambda _, sample: spell(TOKENIZER, worker.says.replace("{}", str(sample)))
    return worker


@pytest.fixture
def replica(connect, worker, tmp_path):
    """Starts another router on the test's store, and returns its client."""

    def start(template="qwen3", **settings):
        return connect(worker, **{"chat_template": template_path(template), "data_dir": tmp_path, **settings})

    return start


@pytest.fixture
def client(replica):
    return replica()
