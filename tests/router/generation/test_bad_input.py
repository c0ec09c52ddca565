"""Bad input is refused by field before any work starts."""

import math

import grpc
import pytest

from rolltap._wire import errors
from rolltap.client import Capture, Client, InvalidRequestError
from rolltap.v1.generation_pb2 import GenerateRequest
from tests.support.canned import CannedWorker, router
from tests.support.models import VOCAB_SIZE
from tests.support.services import in_process

GOOD = [1, 2]


@pytest.fixture(scope="module")
def served(tiny_llama, telemetry):
    worker = CannedWorker(tiny_llama, hooks=["resid_post"], context_length=64)
    with in_process(worker.listening()), router(worker, telemetry=telemetry, max_rollouts=100) as address:
        yield worker, address


@pytest.mark.parametrize(
    ("prompts", "options", "field"),
    [
        ([], {}, "prompts"),
        ([GOOD] * 101, {}, "prompts"),
        ([GOOD, ""], {}, "prompts[1].text"),
        ([GOOD, []], {}, "prompts[1].token_ids"),
        ([GOOD, [1, VOCAB_SIZE]], {}, "prompts[1].token_ids"),
        ([GOOD, [-1]], {}, "prompts[1].token_ids"),
        ([GOOD, [1] * 64], {}, "prompts[1].token_ids"),
        ([GOOD, "a b " * 100], {}, "prompts[1].text"),
        ([GOOD, "a" * 10_000_000], {}, "prompts[1].text"),
        ([GOOD, [1 << 40]], {}, "prompts[1]"),
        ([GOOD, [1.5]], {}, "prompts[1]"),
        ([GOOD, b"bytes"], {}, "prompts[1]"),
        ([GOOD, "\ud800"], {}, "prompts[1]"),
        (GOOD, {}, "prompts[0]"),
        ([GOOD], {"n": 0}, "n"),
        ([GOOD], {"n": 101}, "n"),
        ([GOOD], {"top_logprobs": 129}, "outputs.top_logprobs"),
        ([GOOD], {"top_logprobs": -1}, "outputs.top_logprobs"),
        ([GOOD], {"max_tokens": 0}, "sampling.max_tokens"),
        ([GOOD], {"max_tokens": "many"}, "sampling.max_tokens"),
        ([GOOD], {"temperature": math.nan}, "sampling.temperature"),
        ([GOOD], {"temperature": math.inf}, "sampling.temperature"),
        ([GOOD], {"temperature": -0.1}, "sampling.temperature"),
        ([GOOD], {"top_k": -2}, "sampling.top_k"),
        ([GOOD], {"top_p": 0}, "sampling.top_p"),
        ([GOOD], {"top_p": math.nan}, "sampling.top_p"),
        ([GOOD], {"min_p": 1.5}, "sampling.min_p"),
        ([GOOD], {"stop_token_ids": [VOCAB_SIZE]}, "sampling.stop_token_ids"),
        ([GOOD], {"stop": [""]}, "sampling.stop"),
        ([GOOD], {"stop": ["a"] * 65}, "sampling.stop"),
        ([GOOD], {"repetition_penalty": 0}, "sampling.repetition_penalty"),
        ([GOOD], {"frequency_penalty": math.nan}, "sampling.frequency_penalty"),
        ([GOOD], {"presence_penalty": 3}, "sampling.presence_penalty"),
        ([GOOD], {"logit_bias": {VOCAB_SIZE: 1}}, f"sampling.logit_bias[{VOCAB_SIZE}]"),
        ([GOOD], {"logit_bias": {"1_0": 1}}, "sampling.logit_bias"),
        ([GOOD], {"logit_bias": {5: 1, "5": 2}}, "sampling.logit_bias"),
        ([GOOD], {"logit_bias": {"3": math.inf}}, "sampling.logit_bias[3]"),
        ([GOOD], {"logit_bias": dict.fromkeys(range(VOCAB_SIZE), -math.inf)}, "sampling.logit_bias"),
        ([GOOD], {"sampling_mask": "all"}, "outputs.sampling_mask"),
        ([GOOD], {"sampling_mask": "support"}, "outputs.sampling_mask"),
        ([GOOD], {"sampling_mask": "selected", "top_k": 4097}, "outputs.sampling_mask"),
        ([GOOD], {"routed_experts_start": 1}, "outputs.routed_experts_start"),
        ([GOOD], {"routed_experts": True, "routed_experts_start": 3}, "outputs.routed_experts_start"),
        ([GOOD], {"temprature": 1}, "temprature"),
        ([GOOD], {"capture": Capture(["resid_past"])}, "capture.hooks"),
        ([GOOD], {"capture": Capture([])}, "capture.hooks"),
        ([GOOD], {"capture": Capture(["resid_post"], [3])}, "capture.layers"),
        ([GOOD], {"capture": Capture(["resid_post"], [-1])}, "capture.layers"),
        ([GOOD], {"capture": Capture(["resid_post"], [])}, "capture.layers"),
        ([GOOD], {"capture": ["resid_post"]}, "capture"),
        ([GOOD], {"engine_options": {"x_probe": {"a": 0}}}, "engine_options[x_probe]"),
    ],
    ids=lambda value: repr(value)[:40],
)
def test_a_bad_value_is_named(served, prompts, options, field):
    worker, address = served
    worker.submissions.clear()
    with Client(address) as client:
        with pytest.raises(InvalidRequestError) as caught:
            client.generate(prompts, **options)
        assert (caught.value.code, caught.value.field) == (grpc.StatusCode.INVALID_ARGUMENT, field)
        assert field in str(caught.value)
        client.generate([[1] * 63])
    assert len(worker.submissions) == 1


def refusal(address, data):
    with grpc.insecure_channel(address) as channel, pytest.raises(grpc.RpcError) as caught:
        list(channel.unary_stream("/rolltap.v1.GenerationService/Generate")(data))
    assert caught.value.code() == grpc.StatusCode.INVALID_ARGUMENT
    return caught.value


@pytest.mark.parametrize(
    ("part", "field"),
    [
        (lambda request: request, "99"),
        (lambda request: request.sampling, "sampling.99"),
        (lambda request: request.prompts[1].token_ids, "prompts[1].token_ids.99"),
    ],
)
def test_an_unknown_field_is_refused_at_any_depth(served, part, field):
    request = GenerateRequest(prompts=[{"token_ids": {"ids": GOOD}}] * 2)
    part(request).MergeFromString(b"\x98\x06\x01")  # field 99 = 1
    failure = errors.from_rpc(refusal(served[1], request.SerializeToString()), "")
    assert (failure.reason, failure.field) == ("UNKNOWN_FIELD", field)


def test_bytes_that_are_no_request_are_refused(served):
    assert "not a valid GenerateRequest" in refusal(served[1], b"\xff\xff").details()


def test_an_error_that_quotes_long_input_stays_under_4_kib(served):
    request = GenerateRequest(prompts=[{"text": "a"}], engine_options={"\U0001f600" * 50_000: "1"})
    failure = refusal(served[1], request.SerializeToString())
    # On the wire, the message is percent-encoded and the details are base64.
    [(_, details)] = failure.trailing_metadata()
    assert 3 * len(failure.details().encode()) + len(details) * 4 / 3 < 4096
