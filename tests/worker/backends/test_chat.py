"""A chat through a router, on every backend."""

from rolltap.client import Client
from tests.engines.stock.checks import assert_min_tokens_holds_the_end_of_turn
from tests.support.canned import router
from tests.support.templates import template_path


def test_min_tokens_holds_the_templates_end_of_turn_after_a_prefill(worker):
    with router(f"grpc://{worker.address}", chat_template=template_path("qwen3")) as address, Client(address) as client:
        assert_min_tokens_holds_the_end_of_turn(client, worker.model)
