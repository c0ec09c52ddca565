import json
import logging
import subprocess
import sys
from datetime import datetime, timedelta

import pytest

from rolltap._wire.errors import error
from rolltap.client import NotFoundError, RolltapError, TelemetryClient
from rolltap.serving.monitoring.logs import JsonFormatter
from tests.serving.monitoring.harness import Scrape
from tests.support.services import eventually, up

# Fails in a handler, in a task, in a callback and in a thread.
FAILING_SERVICE = """
import asyncio, logging, sys, threading
from rolltap.serving.monitoring.logs import start_logging
from rolltap.serving.monitoring.config import MonitoringConfig

def tokenize(prompt):
    try:
        {}[prompt]
    except Exception as cause:
        cause.add_note(prompt)
        int(prompt)

async def call(prompt):
    tokenize(prompt)

async def serve(prompt):
    try:
        tokenize(prompt)
    except Exception:
        logging.getLogger("rolltap.router").exception("a call failed")
    asyncio.create_task(call(prompt))
    asyncio.get_running_loop().call_soon(tokenize, prompt)
    threading.Thread(target=tokenize, args=[prompt]).start()
    await asyncio.sleep(0.01)

start_logging("router", MonitoringConfig(log_format=sys.argv[1]))
asyncio.run(serve(sys.argv[2]))
"""


@pytest.fixture
def lines(caplog):
    caplog.set_level(logging.DEBUG, "rolltap")
    caplog.handler.setFormatter(JsonFormatter("test"))

    def having(**fields):
        return [line for line in map(json.loads, caplog.text.splitlines()) if fields.items() <= line.items()]

    return having


def test_each_rollout_has_a_debug_line_on_the_router_and_the_worker(services, lines):
    rollouts = services.client.generate(["a walrus"], n=2, max_tokens=3, ignore_eos=True)
    assert len(rollouts) == 2
    for rollout in rollouts:
        counts = {"prompt_tokens": len(rollout.prompt_token_ids), "output_tokens": 3}
        found = lines(request_id=rollout.request_id, level="debug", outcome="length", **counts)
        assert [line["logger"] for line in found] == [
            "rolltap.worker.rpc.monitor",
            "rolltap.router.generation.call_monitor",
        ]
        assert found[0]["trace_id"] == found[1]["trace_id"]
    assert "walrus" not in str(lines())


def test_a_failure_has_its_request_id_and_not_the_workers_words(canned, connect, lines):
    first, second = canned(), canned()
    first.failure = second.failure = error("INTERNAL", "cannot run the prompt 'a walrus'")
    with pytest.raises(RolltapError, match="walrus"):
        connect(first, second, max_attempts=2).generate(["a walrus"])
    request_id = first.submissions[0].rollouts[0].request_id
    moved, failed = lines(request_id=request_id, reason="INTERNAL")
    assert (moved["level"], failed["level"], failed["outcome"]) == ("info", "warning", "failed")
    eventually(lambda: lines(method="Generate", code="INTERNAL", level="warning"))
    assert "walrus" not in str(lines())


def test_a_process_writes_json_lines(services):
    with TelemetryClient(services.telemetry) as store, pytest.raises(NotFoundError):
        store.read('no "such"\nid', "resid_post", layer=0)
    eventually(lambda: "NOT_FOUND" in services.telemetry_log.read_text())
    written = [json.loads(line) for line in services.telemetry_log.read_text().splitlines()]
    [line] = [line for line in written if line.get("code") == "NOT_FOUND"]
    assert (line["service"], line["level"], line["request_id"]) == ("telemetry", "info", 'no "such"\nid')
    assert datetime.fromisoformat(line["time"]).utcoffset() == timedelta(0)


def test_a_traceback_stays_on_one_line(lines):
    logging.getLogger("rolltap.test").error("it broke", exc_info=ExceptionGroup("", [OSError(28, "x")]))
    [line] = lines(message="it broke")
    assert line["exception"].splitlines()[::2] == ["ExceptionGroup", "OSError: No space left on device"]


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_an_unexpected_failure_is_logged_without_the_text_that_it_quotes(log_format):
    result = subprocess.run(
        [sys.executable, "-c", FAILING_SERVICE, log_format, "a walrus"], capture_output=True, text=True, check=True
    )
    assert "walrus" not in result.stderr
    assert result.stderr.count("KeyError") == result.stderr.count("ValueError") == 4
    assert "in tokenize" in result.stderr


@pytest.mark.slow
def test_up_hands_the_flags_to_every_service(tiny_llama, tmp_path, capfd):
    with up("--model", tiny_llama, "--data-dir", tmp_path, "--log-format", "json", "--metrics-port", 0):
        written = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
        found = {line["service"]: line["message"].split("/")[2] for line in written if "/metrics" in line["message"]}
        assert found.keys() == {"router", "worker", "telemetry"}
        for service, address in found.items():
            assert f"rolltap_{service}_memory_usage_ratio" in Scrape(address).text
