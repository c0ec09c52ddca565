"""kill -9 of a router straight after its reply, while the telemetry service has nothing yet."""

import threading

import numpy as np
import pytest

from rolltap.client import Capture, Client
from tests.support import reference
from tests.support.gate import gate
from tests.support.services import in_process, process

pytestmark = pytest.mark.slow


def test_records_and_activations_outlive_the_router_and_its_worker(
    stack, connect, moe_worker, tiny_moe, telemetry, store, tmp_path
):
    passing = threading.Event()
    passing.set()
    held = ("--telemetry", stack.enter_context(in_process(gate(telemetry, passing.is_set))))
    worker = stack.enter_context(process("worker", "--model", tiny_moe, "--device", "cpu", *held))
    flags = ("--worker", f"grpc://{worker.address}", "--data-dir", tmp_path, "--record-all")
    router = stack.enter_context(process("router", *flags, *held))
    passing.clear()
    with Client(router.address) as client:
        options = {"max_tokens": 6, "ignore_eos": True, "top_logprobs": 2}
        captured = client.generate([[5, 6, 7], [8, 9]], n=2, capture=Capture(["resid_post"], [1]), **options)
        plain = client.generate([[3 + i] for i in range(32)], n=8, **options)
    for service in (router, worker):
        service.process.kill()
        service.process.wait()

    connect(moe_worker, data_dir=tmp_path)
    for rollout in (*captured, *plain):
        record = store.request(rollout.request_id, wait=120)
        np.testing.assert_array_equal(record.token_ids, rollout.token_ids)
        np.testing.assert_array_equal(record.logprobs, rollout.logprobs)
    for rollout in captured:
        alone = reference.solo(tiny_moe, rollout.prompt_token_ids, rollout.token_ids)
        reference.assert_close(store.read(rollout.request_id, "resid_post", 1, wait=120), alone.resid_post[1])
        np.testing.assert_array_equal(store.read(rollout.request_id, "top_logprobs", wait=120), rollout.top_logprobs)
