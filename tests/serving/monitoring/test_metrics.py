"""Known work moves each metric by a known amount."""

import socket
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from rolltap._wire.errors import RolltapError
from rolltap._wire.sender import Sender
from rolltap.client import InvalidRequestError
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.monitoring.metrics import Metrics
from rolltap.serving.process.startup import StartupError
from rolltap.v1.telemetry_pb2 import WriteRequest
from rolltap.v1.telemetry_pb2_grpc import TelemetryServiceStub
from tests.serving.monitoring.harness import Scrape, fetch
from tests.support.services import eventually, in_process, run
from tests.telemetry.messages import batch, record, segment, values

SCRAPED = MonitoringConfig(metrics_port=0)


def test_tokens_and_prefix_hits(services):
    router, worker = Scrape(services.router_metrics), Scrape(services.worker_metrics)
    prompt = list(range(100, 140))
    rollouts = [each for n in (3, 1) for each in services.client.generate([prompt], n=n, max_tokens=5, ignore_eos=True)]
    assert [rollout.cached_tokens for rollout in rollouts] == [0, 0, 0, 32]  # two full pages

    for name, before in {"router": router, "worker": worker}.items():
        assert before.growth(f"{name}_output_tokens_total") == 20
        assert before.growth(f"{name}_cached_tokens_total") == 32
        assert before.growth(f"{name}_rollouts_total", outcome="length") == before.growth(f"{name}_rollouts_total") == 4
        assert before.growth(f"{name}_time_to_first_token_seconds_count") == 4
    assert router.growth("router_prompt_tokens_total") == 4 * 40
    assert worker.growth("worker_prompt_tokens_total") == 2 * 40
    assert worker.growth("worker_steps_total") == 10
    assert router.growth("router_queue_seconds_count") == 2
    assert router.growth("router_rollout_seconds_count") == 4
    eventually(lambda: router.growth("router_grpc_calls_total", method="Generate", code="OK") == 2)


def test_kv_use_and_waiting_rollouts(services):
    worker, router = Scrape(services.worker_metrics), Scrape(services.router_metrics)
    assert worker("worker_kv_cache_usage_ratio") == 0
    stream = services.client.stream([[5]], n=300, ignore_eos=True)  # more than the pages or the seats
    next(stream)
    services.client.pause("keep")
    try:

        def settled():
            now = Scrape(services.worker_metrics)
            ended = now("worker_rollouts_total") - worker("worker_rollouts_total")
            return now("worker_running_rollouts") + now("worker_waiting_rollouts") + ended == 300 and now

        held = eventually(settled)
        running, waiting = held("worker_running_rollouts"), held("worker_waiting_rollouts")
        assert running > 0 and waiting > 0
        assert 0 < held("worker_kv_cache_usage_ratio") <= 1
        stream.close()
        eventually(lambda: worker.growth("worker_rollouts_total") == 300)
        eventually(lambda: Scrape(services.worker_metrics)("worker_kv_cache_usage_ratio") == 0)
        assert router.growth("router_rollouts_total", outcome="cancelled") >= running + waiting
        eventually(lambda: router.growth("router_grpc_calls_total", method="Generate", code="CANCELLED") == 1)
    finally:
        services.client.resume()


def test_calls_are_labelled_by_route_and_code_and_never_by_their_text(services):
    before, http = Scrape(services.router_metrics), services.router.http
    with pytest.raises(InvalidRequestError, match="temperature"):
        services.client.generate([[1]], temperature=-1)
    with grpc.insecure_channel(services.router) as channel, pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
        channel.unary_unary("/rolltap.v1.GenerationService/walrus")(b"")
    assert fetch(http, "/v1/completions", {"prompt": "walrus", "max_tokens": 1})[0] == 200
    assert fetch(http, "/sessions/walrus")[0] == fetch(http, "/walrus", method="PATCH")[0] == 404

    eventually(lambda: before.growth("router_grpc_calls_total", method="Generate", code="INVALID_ARGUMENT") == 1)
    for method, route, code in [("POST", "/v1/completions", "200"), ("GET", "/sessions/{session}", "404")]:
        assert before.growth("router_http_requests_total", method=method, route=route, code=code) == 1
    assert before.growth("router_http_requests_total", method="*", route="unmatched", code="404") == 1
    assert "walrus" not in Scrape(services.router_metrics).text


def test_sessions(services):
    before = Scrape(services.router_metrics)
    session = services.client.create_session()
    for _ in range(2):
        session.chat([{"role": "user", "content": "hi"}], max_tokens=2)
    assert before.growth("router_sessions_created_total") == before.growth("router_cached_sessions") == 1
    assert before.growth("router_session_turns_total") == 2
    assert before.growth("router_session_cache_bytes") > 0


def test_ingest_counts_what_was_committed(services):
    before = Scrape(services.telemetry_metrics)
    write = WriteRequest(batches=[batch("a", values(4, 8))], records=[record("a", 11)], drops=[segment("a", 4, 11)])
    with grpc.insecure_channel(services.telemetry) as channel:
        TelemetryServiceStub(channel).Write(write)
        with pytest.raises(grpc.RpcError, match="request_id"):
            TelemetryServiceStub(channel).Write(WriteRequest(records=[record("", 1)]))
    assert before.growth("telemetry_ingested_bytes_total") == write.ByteSize()
    assert before.growth("telemetry_ingested_records_total") == 1
    assert before.growth("telemetry_dropped_positions_total") == 7
    after = Scrape(services.telemetry_metrics)
    assert after("telemetry_queued_bytes") == after("telemetry_ingest_lag_seconds") == 0


def test_lag_grows_while_telemetry_is_down(stack):
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    sender, metrics = Sender(f"127.0.0.1:{closed.getsockname()[1]}"), Metrics("worker")
    stack.callback(sender.close, 0)
    metrics.read_sender(sender)
    address = stack.enter_context(in_process(metrics.listen("127.0.0.1", 0)))
    assert Scrape(address)("worker_unstored_seconds") == 0
    sender.send_record(unsent := record("a", 1000))
    before = Scrape(address)
    assert before("worker_unstored_bytes") > unsent.ByteSize()
    assert before.growth("worker_unstored_seconds") > 0


def test_queued_calls_failovers_and_workers_by_state(canned, connect):
    first, second = canned(), canned()
    first.held = True
    client = connect(first, second, monitoring=SCRAPED)
    before = Scrape(client.address.metrics)
    assert before("router_workers", state="serving") == before("router_workers") == 2
    reasons = {each.labels["reason"] for each in before.samples if each.name == "rolltap_router_failovers_total"}
    assert reasons == {"WORKER_LOST", "INTERNAL", "OVERLOADED", "STOPPING", "DRAINED"}  # or rate() misses the first
    stream = client.stream([[1, 2, 3]], max_tokens=4)
    next(stream)
    assert before.growth("router_running_rollouts") == 1
    run(first.server.set_healthy(False))
    list(stream)
    assert before.growth("router_failovers_total", reason="WORKER_LOST") == before.growth("router_failovers_total") == 1
    assert before.growth("router_output_tokens_total") == 4
    assert before.growth("router_time_to_first_token_seconds_count", stream="true") == 1
    assert before.growth("router_workers", state="down") == 1

    first.held = False
    run(first.server.set_healthy(True))
    eventually(lambda: before.growth("router_workers", state="serving") == 0)
    client.pause()
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(client.generate, [[1], [2]]) for _ in range(3)]
        eventually(lambda: before.growth("router_queued_calls") == 3)
        client.resume()
        assert [len(call.result()) for call in calls] == [2, 2, 2]
    assert before.growth("router_queued_calls") == 0


def test_an_unknown_finish_reason_is_a_failure_and_no_label(canned, connect):
    worker = canned()
    worker.ending = 9
    client = connect(worker, monitoring=SCRAPED)
    with pytest.raises(RolltapError, match="finish_reason"):
        client.generate([[1]])
    after = Scrape(client.address.metrics)
    assert after("router_rollouts_total", outcome="failed") == after("router_rollouts_total") == 1


def test_a_port_in_use_is_named(services, canned, connect):
    taken = int(services.worker_metrics.split(":")[1])
    with pytest.raises(StartupError, match="--metrics-port"):
        connect(canned(), monitoring=MonitoringConfig(taken))
