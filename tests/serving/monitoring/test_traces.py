"""Spans as a collector receives them."""

import json
import secrets
import subprocess
import sys

import grpc
import pytest

from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.startup import StartupError
from rolltap.v1.generation_pb2 import GenerateRequest
from rolltap.v1.generation_pb2_grpc import GenerationServiceStub
from rolltap.v1.telemetry_pb2 import ListRequestsRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.serving.monitoring.harness import fetch
from tests.support.services import eventually, in_process, run
from tests.support.sglang import FakeSglang
from tests.support.vllm import StandIn

PARENT = "00f067aa0ba902b7"


@pytest.fixture
def trace_id():
    return secrets.token_hex(16)


def context(trace_id, flags="01"):
    return {"traceparent": f"00-{trace_id}-{PARENT}-{flags}", "tracestate": "trainer=7"}


def generate(address, headers, **fields):
    request = GenerateRequest(prompts=[{"text": "a walrus"}], sampling={"max_tokens": 4, "ignore_eos": True}, **fields)
    with grpc.insecure_channel(address) as channel:
        yield from GenerationServiceStub(channel).Generate(request, metadata=[*headers.items()])


def test_a_grpc_call_reaches_the_worker_in_its_callers_trace(services, collector, trace_id):
    replies = generate(services.router, context(trace_id), n=2)
    request_ids = {chunk.request_id for reply in replies for chunk in reply.chunks} - {""}
    call, queue, attempt, *rollouts = collector.trace(trace_id, 5)

    assert (call.name, queue.name, attempt.name) == ("rolltap.v1.GenerationService/Generate", "queue", "attempt")
    assert (call.parent, queue.parent, attempt.parent) == (PARENT, call.id, call.id)
    assert set(queue.attributes["rolltap.request_ids"]) == set(attempt.attributes["rolltap.request_ids"]) == request_ids
    assert attempt.attributes["rolltap.output_tokens"] == 8
    assert {span.attributes["rolltap.request_id"] for span in rollouts} == request_ids
    for span in rollouts:
        assert (span.service, span.parent, span.attributes["rolltap.output_tokens"]) == (
            "rolltap-worker",
            attempt.id,
            4,
        )
    assert not any(b"walrus" in body for body in collector.bodies)
    assert not any(span.name.endswith(("Describe", "Serve", "Write")) for span in collector.spans)


def test_an_http_request_and_a_telemetry_call_join_a_trace(services, collector, trace_id):
    _, body = fetch(services.router.http, "/v1/completions", {"prompt": "a walrus", "max_tokens": 2}, context(trace_id))
    with grpc.insecure_channel(services.telemetry) as channel:
        TelemetryServiceStub(channel).ListRequests(ListRequestsRequest(), metadata=[*context(trace_id).items()])
    call, _, attempt, _, listing = collector.trace(trace_id, 5)
    assert (call.name, call.parent, call.attributes["http.response.status_code"]) == (
        "POST /v1/completions",
        PARENT,
        200,
    )
    assert attempt.attributes["rolltap.prompt_tokens"] == json.loads(body)["usage"]["prompt_tokens"]
    assert (listing.service, listing.parent) == ("rolltap-telemetry", PARENT)


def test_a_move_is_a_second_attempt(canned, connect, collector, trace_id):
    first, second = canned(), canned()
    first.held = True
    client = connect(first, second, monitoring=MonitoringConfig(otlp_endpoint=collector.url))
    replies = generate(client.address, context(trace_id), stream=True)
    next(replies)
    run(first.server.set_healthy(False))
    list(replies)
    spans = collector.trace(trace_id, 5)
    assert [(span.name, span.failed) for span in spans[1:]] == [
        *[("queue", False), ("attempt", True)],
        *[("queue", False), ("attempt", False)],
    ]
    keys = ("rolltap.attempt", "rolltap.worker", "rolltap.output_tokens", "error.type")
    assert [[*map(span.attributes.get, keys)] for span in spans[2::2]] == [
        [0, first.url, 1, "WORKER_LOST"],
        [1, second.url, 3, None],
    ]


@pytest.mark.parametrize("engine", ["sglang", "vllm"])
@pytest.mark.parametrize("stream", [False, True])
def test_http_engines_get_the_attempt(stack, connect, collector, tiny_llama, trace_id, monkeypatch, engine, stream):
    kind, seen = {"sglang": FakeSglang, "vllm": StandIn}[engine], []
    answer = kind._generate

    async def spy(self, request, *rest):
        seen.append(request.headers)
        return await answer(self, request, *rest)

    monkeypatch.setattr(kind, "_generate", spy)
    fake = kind(tiny_llama)
    stack.enter_context(in_process(fake.listening() if engine == "sglang" else fake.serve()))
    client = connect(fake, monitoring=MonitoringConfig(otlp_endpoint=f"{collector.url}/v1/traces"))
    list(generate(client.address, context(trace_id), stream=stream))
    attempt = collector.trace(trace_id, 3)[-1]
    assert (seen[-1]["traceparent"], seen[-1]["tracestate"]) == (f"00-{trace_id}-{attempt.id}-01", "trainer=7")


def test_an_unsampled_call_sends_nothing_and_a_bad_header_starts_a_trace(services, collector, trace_id):
    list(generate(services.router, context(trace_id, flags="00")))
    request_id = next(generate(services.router, {"traceparent": "nonsense"})).chunks[0].request_id
    [last] = eventually(lambda: [s for s in collector.spans if s.attributes.get("rolltap.request_id") == request_id])
    assert collector.trace(last.trace, 4)[0].parent == ""
    assert collector.trace(trace_id, 0) == []


def test_with_traces_off_nothing_is_carried(canned, connect, trace_id):
    worker = canned()
    list(generate(connect(worker).address, context(trace_id)))
    assert not worker.submissions[0].trace_context


@pytest.mark.slow
def test_the_services_import_without_opentelemetry():
    """Whether it is loaded tells nothing, since the Redis client loads it wherever it is installed."""
    code = "import sys; sys.modules['opentelemetry'] = None; import rolltap.router.app, rolltap.telemetry.app"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_missing_extra_is_named(canned, connect, collector, monkeypatch):
    monkeypatch.setitem(sys.modules, "rolltap.serving.monitoring.otlp", None)
    with pytest.raises(StartupError, match="'traces' extra"):
        connect(canned(), monitoring=MonitoringConfig(otlp_endpoint=collector.url))


@pytest.mark.parametrize("url", ["127.0.0.1:4318", "grpc://127.0.0.1", "http://a:s3cret@127.0.0.1", "http://[::1]:x"])
def test_a_bad_endpoint_is_refused_and_not_repeated(url):
    with pytest.raises(StartupError, match="--otlp-endpoint") as refusal:
        MonitoringConfig(otlp_endpoint=url)
    assert url not in str(refusal.value)
