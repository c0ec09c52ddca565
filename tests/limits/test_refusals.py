"""Each limit that one call can pass, passed by as much as a request allows. The service refuses it, and goes on."""

import re

import grpc
import httpx2
import numpy as np
import pytest
from google.protobuf.descriptor_pool import Default
from google.protobuf.message_factory import GetMessageClass

from rolltap._wire import errors
from rolltap._wire.channels import MIB
from rolltap._wire.codec.fields import field_opening
from rolltap._wire.tensors import to_tensor
from rolltap.client import Client, TelemetryClient
from tests.limits.conftest import capped
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, segment, values

pytestmark = pytest.mark.slow

FULL = 60 * MIB
HI = [{"text": "Hi"}]
USER = [{"role": "user", "content": "Hi"}]
DAYS = [{"seconds": 86_400 * day} for day in range(33)]


def text(size=FULL):
    return "a b " * (size // 4)


def empties(*path):
    """A full request of empty messages, at this path of field numbers. Each takes 2 bytes, and far more parsed."""
    data = field_opening(path[-1], 0) * (FULL // 2)
    for number in reversed(path[:-1]):
        data = field_opening(number, len(data)) + data
    return data


def sampling(**fields):
    return {"prompts": HI, "sampling": fields}


def one_batch(**fields):
    tensor = {"hook": HOOK, "tensor": to_tensor(values(1, 1))}
    return {"batches": [{"segments": [segment("r", 0, 1)], "tensors": [tensor], **fields}]}


# By RPC: what the refusal must say, and the request.
ROUTER = {
    "GenerationService.Generate": [
        ("larger than max", lambda: {"prompts": [{"text": text(65 * MIB)}]}),
        ("2000000 fields", lambda: empties(1)),
        ("--max-rollouts", lambda: {"prompts": HI, "n": 2**31 - 1}),
        ("--max-rollouts", lambda: {"prompts": HI * 500_000}),
        ("length is 32768", lambda: {"prompts": [{"text": text()}]}),
        ("length is 32768", lambda: {"prompts": [{"text": text(200_000)}] * 300}),
        ("length is 32768", lambda: {"prompts": [{"token_ids": {"ids": [3] * (FULL // 2)}}]}),
        ("stop_token_ids.*1024", lambda: sampling(stop_token_ids=[3] * (FULL // 2))),
        ("up to 64 strings", lambda: sampling(stop=["a"] * MIB)),
        ("1024 characters", lambda: sampling(stop=[text()])),
        ("logit_bias.*10000", lambda: sampling(logit_bias={3: 10_001})),
        ("top_logprobs.*128", lambda: {"prompts": HI, "outputs": {"top_logprobs": 2**31 - 1}}),
        ("top_k from 1 to 4096", lambda: {**sampling(top_k=4097), "outputs": {"sampling_mask": 2}}),
        ("engine_options.*1048576", lambda: {"prompts": HI, "engine_options": {"a": f"[{'[],' * (FULL // 3)}0]"}}),
        ("hooks.*256", lambda: {"prompts": HI, "capture": {"hooks": [HOOK] * MIB}}),
        ("hooks.*256 bytes", lambda: {"prompts": HI, "capture": {"hooks": ["1." * (FULL // 2)]}}),
    ],
    "GenerationService.Score": [
        ("length is 32768", lambda: {"items": [{"prompt": HI[0], "completion": {"text": text()}}]}),
    ],
    "GenerationService.Abort": [
        ("4096 ids", lambda: {"request_ids": ["a"] * MIB}),
        ("idempotency_key.*256", lambda: {"request_ids": ["a"], "idempotency_key": text()}),
    ],
    "ChatService.Chat": [
        ("2000000 fields", lambda: empties(1, 4)),
        ("messages.*65536", lambda: {"messages": USER * 500_000}),
        ("tools.*4096", lambda: {"messages": USER, "tools": ["{}"] * MIB}),
        ("chat_template_kwargs.*1048576", lambda: {"messages": USER, "chat_template_kwargs": {"a": text()}}),
        ("length is 32768", lambda: {"messages": [{"role": "user", "content": text()}]}),
        ("tools.*1000000", lambda: {"messages": USER, "tools": [f"[{'[],' * (FULL // 3)}0]"]}),
    ],
    "SessionService.CreateSession": [
        ("settings.*262144", lambda: {"settings": {"metadata": {"a": f'"{text()}"'}}}),
        ("idempotency_key.*256", lambda: {"idempotency_key": text()}),
    ],
    "SessionService.ListSessions": [("page_size.*1000", lambda: {"page_size": 2**32 - 1})],
    "FleetService.ListWorkers": [("page_size.*1000", lambda: {"page_size": 2**32 - 1})],
}
STORE = {
    "TelemetryService.Write": [
        ("larger than max", lambda: {"batches": [batch("r", values(17, MIB))]}),
        ("2000000 fields", lambda: empties(1, 4)),
        ("times tensors.*100000", lambda: one_batch(segments=[{}] * 100_000, tensors=[{}] * 100_000)),
        ("drops.*100000", lambda: {"drops": [segment("r", 0, 1)] * 100_001}),
        ("33 dates", lambda: {"batches": [batch("r", values(1, 1), time=day) for day in DAYS]}),
        ("33 dates", lambda: {"records": [record("r", 1, request_time=day) for day in DAYS]}),
        ("request_id.*256", lambda: one_batch(segments=[segment(text(), 0, 1)])),
        ("hook.*256", lambda: one_batch(tensors=[{"hook": text()}])),
        ("model.*4096", lambda: one_batch(model=text())),
        ("1970 to 2099", lambda: one_batch(segments=[segment("r", 0, 1, time={"seconds": 2**62})])),
        ("axes.*8", lambda: one_batch(tensors=[{"hook": HOOK, "tensor": {"dtype": 1, "shape": [1] * (FULL // 2)}}])),
        ("beside its tokens.*1048576", lambda: {"records": [record("r", 1, workers=[text()])]}),
    ],
    "TelemetryService.Read": [("wait_seconds.*3600", lambda: {"request_id": "r", "hook": HOOK, "wait_seconds": 3601})],
    "TelemetryService.ListRequests": [
        ("page_size.*1000", lambda: {"page_size": 2**32 - 1}),
        ("model.*4096", lambda: {"model": text()}),
    ],
    "TelemetryService.Delete": [
        ("request_ids.*1000", lambda: {"request_ids": ["a"] * MIB}),
        ("session_id.*256", lambda: {"session_id": text()}),
    ],
    "TelemetryService.Query": [
        ("query.*131072", lambda: {"query": f"SELECT '{text()}'"}),
        ("parameters.*1048576", lambda: {"query": "SELECT {a:String}", "parameters": {"a": {"text": text()}}}),
        ("--max-query-result-rows", lambda: {"query": "SELECT arrayJoin(range(1000000))"}),
        ("--max-query-result-mb", lambda: {"query": "SELECT range(arrayJoin(range(3000, 6000)))"}),
        ("--max-query-memory-mb", lambda: {"query": "SELECT uniqExact(toString(arrayJoin(range(50000000))))"}),
        ("a row of its result", lambda: {"query": "SELECT arrayMap(x -> 'abcdefgh', range(1000000))"}),
    ],
}
# The body is the start, then the unit until it is full, then the end.
BODIES = [
    ("over 64 MiB", "/generate", b'{"text": "' + b"a" * 5 * MIB, b"a", b'"}'),
    ("nested under 255", "/generate", b'{"a": ' + b"[" * 300 + b"]" * 300, b" ", b"}"),
    ("1000000 arrays", "/generate", b'{"input_ids": [', b"[],", b"[]]}"),
    ("1000000 arrays", "/v1/chat/completions", b'{"messages": [', b"{},", b"{}]}"),
    ("length is 32768", "/v1/responses", b'{"input": "', b'[{\\"', b'"}'),
    ("2000000 values", "/generate", b'{"text": [', b"3,", b"3]}"),
    ("text: .*string", "/generate", b'{"text": [', b"3,".ljust(32), b"3]}"),
    ("tools.*4096", "/v1/chat/completions", b'{"messages": [{"role": "user"}], "tools": [', b"3,".ljust(32), b"3]}"),
    ("length is 32768", "/generate", b'{"input_ids": [', b"3,", b"3]}"),
]


def cases(table):
    return [pytest.param(rpc, *case, id=f"{rpc} {case[0]}") for rpc, cases in table.items() for case in cases]


def call(service, rpc, request):
    method = Default().FindMethodByName(f"rolltap.v1.{rpc}")
    if isinstance(request, dict):
        request = GetMessageClass(method.input_type)(**request).SerializeToString()
    with grpc.insecure_channel(service.address) as channel, capped(service):
        try:
            list(channel.unary_stream(f"/{method.containing_service.full_name}/{method.name}")(request))
        except grpc.RpcError as failure:
            raise errors.from_rpc(failure, service.address) from None


def check_generates(router):
    with Client(router.address, retry_seconds=0) as client:
        assert len(client.generate([[3, 4]], max_tokens=5)[0].token_ids) == 5


@pytest.mark.parametrize(("rpc", "refusal", "make"), cases(ROUTER))
def test_the_router(router, rpc, refusal, make):
    with pytest.raises(errors.RolltapError, match=refusal):
        call(router, rpc, make())
    check_generates(router)


@pytest.mark.parametrize(
    "options",
    [
        {"stop_token_ids": [3] * 1024},
        {"stop": ["§" * 1024] * 64},
        {"logit_bias": {3: -10_000}},
        {"top_logprobs": 128},
        {"top_k": 4096, "sampling_mask": "selected"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_an_option_at_its_limit_is_served(router, options):
    with Client(router.address, retry_seconds=0) as client:
        [rollout] = client.generate([[3, 4]], max_tokens=2, **options)
    assert len(rollout.token_ids) == 2


def test_a_prompt_that_fills_the_context_is_served(router):
    with Client(router.address, retry_seconds=0) as client:
        [rollout] = client.generate([[3] * 32_767], max_tokens=1)
    assert (len(rollout.prompt_token_ids), len(rollout.token_ids)) == (32_767, 1)


def test_a_sessions_annotations(router):
    with Client(router.address, retry_seconds=0) as client:
        session = client.create_session()
        with capped(router), pytest.raises(errors.InvalidRequestError, match="metadata"):
            session.annotate(metadata={"a": text()})
        session.annotate(reward=1)


@pytest.mark.parametrize("case", BODIES, ids=[f"{route} {refusal}" for refusal, route, *_ in BODIES])
def test_http(router, case):
    refusal, route, start, unit, end = case
    body = start + unit * (FULL // len(unit)) + end
    with capped(router):
        response = httpx2.post(f"http://{router.http}{route}", content=body, trust_env=False, timeout=None)
    assert response.status_code in (400, 413)
    assert re.search(refusal, response.json()["error"]["message"])
    check_generates(router)


@pytest.mark.parametrize(("rpc", "refusal", "make"), cases(STORE))
def test_the_telemetry_service(store, rpc, refusal, make):
    with pytest.raises(errors.RolltapError, match=refusal):
        call(store, rpc, make())
    rows = np.float32([[1, 2]])
    call(store, "TelemetryService.Write", {"batches": [batch("good", rows)], "records": [record("good", 1)]})
    with TelemetryClient(store.address, retry_seconds=0) as client:
        assert_same_bits(client.read("good", HOOK, 0), rows)
