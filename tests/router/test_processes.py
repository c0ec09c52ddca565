"""`rolltap router --processes 2`: two replicas on one set of ports."""

import re
import socket
import ssl
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import psutil
import pytest

from rolltap.cli.children import Child
from rolltap.client import Client
from tests.router.generation.test_delivery import assert_canned
from tests.support.canned import CannedWorker
from tests.support.certificates import Authority
from tests.support.services import eventually, in_process, one_line_error, run_command
from tests.support.templates import template_path

pytestmark = pytest.mark.slow


def start(stack, worker, folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as unused:
        metrics_port = unused.getsockname()[1]
    ports = "--port", 0, "--http-port", 0, "--metrics-port", metrics_port
    router = Child("router", ["--processes", 2, "--worker", worker.url, "--data-dir", folder, *ports, *flags])
    stack.callback(router.stop)
    router.address, router.metrics_port = router.wait_until_ready(), metrics_port
    return router


@pytest.fixture(scope="module")
def worker(tiny_llama):
    with in_process(CannedWorker(tiny_llama).listening()) as worker:
        yield worker


@pytest.fixture(scope="module")
def router(worker, tmp_path_factory):
    with ExitStack() as stack:
        yield start(
            stack, worker, tmp_path_factory.mktemp("data"), "--reset-fleet", "--chat-template", template_path("qwen2_5")
        )


def http(router, method, path, **options):
    """Each request has a connection of its own, which the kernel gives to either process."""
    return httpx2.request(method, f"http://{router.addresses['http']}{path}", trust_env=False, timeout=60, **options)


def by_process(router, name):
    text = httpx2.get(f"http://127.0.0.1:{router.metrics_port}/metrics", trust_env=False).text
    assert text.count(f"# TYPE {name} ") == 1
    totals = {}
    for process, value in re.findall(rf'(?m)^{name}{{.*process="(\d+)".*}} (\S+)$', text):
        totals[process] = totals.get(process, 0) + float(value)
    return totals


def generate_until_both_serve(router):
    before = by_process(router, "rolltap_router_output_tokens_total")
    for calls in range(1, 10_000):
        with Client(router.address) as client:
            assert_canned(client.generate([[calls % 50]], top_logprobs=3)[0], [calls % 50], 0, 4, 3)
        now = by_process(router, "rolltap_router_output_tokens_total")
        if all(now.get(process, 0) > before.get(process, 0) for process in "01"):
            return 4 * calls, sum(now.values()) - sum(before.values())


def test_both_processes_serve_and_one_port_has_all_their_metrics(router):
    sampled, counted = generate_until_both_serve(router)
    assert sampled == counted


def test_a_session_goes_on_through_either_process(router):
    with Client(router.address) as client:
        session, messages, said = client.create_session(max_tokens=3, extend_after_length=True), [], []
        while len(list(filter(None, by_process(router, "rolltap_router_session_turns_total").values()))) < 2:
            messages.append({"role": "user", "content": "Go on."})
            with Client(router.address) as other:
                [choice] = other.session(session.id).chat(messages).choices
            messages.append(choice.message)
            said += choice.rollout.token_ids.tolist()
        [sample] = session.samples()
    assert sample.token_ids[sample.loss_mask == 1].tolist() == said


def test_the_first_process_sees_every_request_that_controls_the_engines(router):
    def requests():
        return by_process(router, "rolltap_router_http_requests_total")

    sent = 0
    while requests().get("1", 0) < 9:
        assert http(router, "POST", "/pause?mode=keep").status_code == 200
        assert http(router, "GET", "/is_paused").json() == {"is_paused": True}
        refusal = http(router, "POST", "/init_weights_update_group", json={"no_such_field": 1})
        assert (refusal.status_code, refusal.json()["success"]) == (400, False)
        assert http(router, "POST", "/resume").status_code == 200
        sent += 4
    eventually(lambda: requests()["0"] == sent)


def test_another_router_cannot_join_the_port(router, tmp_path):
    port = router.address.rpartition(":")[2]
    result = run_command("router", "--processes", 2, "--port", port, "--data-dir", tmp_path)
    assert "is in use" in one_line_error(result)


def test_a_killed_process_is_started_again_and_the_fleet_is_not_reset(router, worker):
    with Client(router.address) as client:
        client.drain_worker(worker.url)
        [second] = psutil.Process(router.process.pid).children()
        second.kill()
        eventually(lambda: "1" not in by_process(router, "rolltap_router_workers"))
        eventually(lambda: "1" in by_process(router, "rolltap_router_workers"))
        assert [each.state for each in client.workers()] == ["draining"]
        client.add_worker(worker.url)
    generate_until_both_serve(router)


def test_a_forwarded_request_keeps_its_scheme(stack, worker, tmp_path):
    tls = Authority(tmp_path).issue("127.0.0.1")
    router = start(stack, worker, tmp_path / "data", "--tls-cert", tls.cert, "--tls-key", tls.key)
    url = f"https://{router.addresses['http']}"
    options = {"verify": ssl.create_default_context(cafile=tls.ca), "trust_env": False, "timeout": 60}
    while not by_process(router, "rolltap_router_http_requests_total").get("1"):
        listed = httpx2.get(f"{url}/list_workers", headers={"rolltap-forwarded": "ftp 10.0.0.1"}, **options)
        assert listed.json() == {"urls": [url]}


def test_a_process_that_is_signalled_twice_still_stops_in_order(router, worker):
    """systemd and Slurm signal every process, and the first process then signals the others too."""
    [second] = psutil.Process(router.process.pid).children()
    worker.held = True
    with ThreadPoolExecutor(32) as threads:
        calls = []
        while not by_process(router, "rolltap_router_running_rollouts").get("1"):
            calls.append(threads.submit(http, router, "POST", "/v1/completions", json={"prompt": [1], "max_tokens": 3}))
            eventually(lambda: len(worker.running) == len(calls))
        for _ in range(2):
            second.terminate()
            time.sleep(0.5)
        worker.held = False
        assert {call.result().status_code for call in calls} == {200}


@pytest.mark.parametrize("signal", ["terminate", "kill"])
def test_no_process_outlives_the_first(stack, worker, tmp_path, signal):
    router = start(stack, worker, tmp_path)
    [second] = psutil.Process(router.process.pid).children()
    getattr(router.process, signal)()
    assert router.process.wait() == {"terminate": 0, "kill": -9}[signal]
    eventually(lambda: not second.is_running() or second.status() == psutil.STATUS_ZOMBIE)
