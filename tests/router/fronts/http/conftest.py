import httpx2
import openai
import pytest

from tests.support.models import spell, tiny_tokenizer
from tests.support.templates import template_path

TOKENIZER = tiny_tokenizer()


@pytest.fixture
def worker(canned):
    """It says `worker.says`, where "{}" is the sample's index."""
    worker = canned()
    worker.says = "Fine.<|im_end|>"
    worker.script = lambda _, sample: spell(TOKENIZER, worker.says.replace("{}", str(sample)))
    return worker


@pytest.fixture
def serve(connect, stack):
    """Starts a router. Its gRPC client also has `url`, a plain `http` client and an `openai` one."""

    def start(*workers, **settings):
        client = connect(*workers, **{"chat_template": template_path("qwen3"), "http_port": 0, **settings})
        client.url = f"http://{client.address.http}"
        client.http = stack.enter_context(httpx2.Client(base_url=client.url, trust_env=False, timeout=60))
        client.openai = openai.OpenAI(
            base_url=f"{client.url}/v1", api_key="none", max_retries=0, http_client=client.http
        )
        return client

    return start


@pytest.fixture
def client(serve, worker):
    return serve(worker)
