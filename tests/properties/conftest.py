import pytest

from tests.support.canned import CannedWorker, router
from tests.support.models import spell, tiny_tokenizer
from tests.support.services import in_process
from tests.support.templates import template_path


@pytest.fixture(scope="module")
def worker(tiny_llama):
    """It says `worker.says`, where "{}" is the sample's index."""
    tokenizer, worker = tiny_tokenizer(), CannedWorker(tiny_llama, context_length=4096)
    worker.says = "Fine.<|im_end|>"
    worker.script = lambda _, sample: spell(tokenizer, worker.says.replace("{}", str(sample)))
    with in_process(worker.listening()):
        yield worker


@pytest.fixture(scope="module")
def address(worker):
    with router(worker, chat_template=template_path("qwen3"), http_port=0, max_rollouts=16) as address:
        yield address
