"""Which model a call reaches, and that it reaches no other."""

import httpx2
import pytest
from typer.testing import CliRunner

from rolltap.cli.flags.models import split_models
from rolltap.cli.main import app
from rolltap.client import NotFoundError, TelemetryClient
from rolltap.router.config import OtherModel, RouterConfig
from rolltap.serving.monitoring.config import MonitoringConfig
from rolltap.serving.process.startup import StartupError
from tests.router.sessions.script import user
from tests.serving.monitoring.harness import Scrape

BODIES = {
    "/v1/completions": {"prompt": [4]},
    "/v1/chat/completions": {"messages": [user("Hi")]},
    "/v1/responses": {"input": "Hi"},
    "/v1/messages": {"messages": [user("Hi")]},
    "/generate": {"input_ids": [4]},
}


@pytest.fixture
def web(stack):
    return lambda client: stack.enter_context(httpx2.Client(base_url=f"http://{client.address.http}", timeout=60))


def test_each_http_route_reaches_the_named_model(both, web, policy, teacher, tiny_llama):
    http = web(both(model_name="policy"))

    def reached(path, body):
        policy.submissions.clear()
        teacher.submissions.clear()
        code = http.post(path, json=body).status_code
        return "teacher" if teacher.submissions else "policy" if policy.submissions else code

    for path, body in BODIES.items():
        for prefix, name, expected in (
            ("", "", "policy"),
            ("", "policy", "policy"),
            ("", tiny_llama, "policy"),
            ("", "teacher", "teacher"),
            ("", "gpt-4o", 404),
            ("/models/teacher", "gpt-4o", "teacher"),
            ("/models/teacher", "teacher", "teacher"),
            ("/models/teacher", "policy", 404),
            ("/models/policy", "gpt-4o", "policy"),
            ("/models/policy", "teacher", 404),
            ("/models/nobody", "", 404),
        ):
            assert reached(prefix + path, body | {"model": name}) == expected, (prefix, path, name)

    for created in (http.post("/sessions", json={"model": "teacher"}), http.post("/models/teacher/sessions")):
        base = f"/sessions/{created.json()['session_id']}"
        for path in ("/v1/chat/completions", "/v1/responses", "/v1/messages"):
            assert reached(base + path, BODIES[path] | {"model": "policy"}) == "teacher"
        assert [each["id"] for each in http.get(f"{base}/v1/models").json()["data"]] == ["teacher"]
        assert http.post(f"{base}/samples", json={}).status_code == 200
    assert http.post("/sessions", json={"model": "nobody"}).status_code == 404
    assert [each["id"] for each in http.get("/v1/models").json()["data"]] == ["policy", "teacher"]
    assert http.post("/v1/completions", json={"model": "teacher", "prompt": [4]}).json()["model"] == "teacher"


def test_workers_and_health_over_http(both, web, policy, teacher, saying):
    client = both()
    http, third = web(client), saying(30)
    assert http.post("/models/org%2Fthird/workers", json={"url": third.url}).status_code == 202
    for prefix, worker in (("", policy), ("/models/teacher", teacher), ("/models/org%2Fthird", third)):
        assert http.get(f"{prefix}/list_workers?all=true").json() == {"urls": [worker.url]}
    assert client.generate([[4]], model="org/third")[0].token_ids[0] == 30

    def health(prefix):
        reply = http.get(f"{prefix}/health")
        return reply.status_code, reply.json()["status"]

    client.pause(model="teacher")
    client.drain_worker(third.url)
    assert [health(f"/models/{name}") for name in ("teacher", "org%2Fthird", "nobody")] == [
        (200, "paused"),
        (503, "no_worker"),
        (404, "no_model"),
    ]
    assert health("") == (200, "ok")
    client.drain_worker(policy.url)
    assert health("") == (200, "no_worker")
    client.drain_worker(teacher.url)
    assert health("") == (503, "no_worker")


def test_a_pause_or_an_abort_of_all_stays_with_its_model(both, policy, teacher):
    client = both()
    policy.held = teacher.held = True
    own, taught = client.stream([[4]]), client.stream([[4]], model="teacher")
    next(own)
    request_id = next(taught).request_id
    client.abort_all()
    assert list(own)[-1].finish_reason == "abort"
    client.pause("keep")
    assert (policy.description.paused, teacher.description.paused) == (True, False)
    assert client.generate([[4]], model="teacher", max_tokens=1)[0].token_ids.tolist() == [20]
    assert [each.load for each in client.workers(model="teacher")] == [1]
    both().abort(request_id)  # through another replica, which is not told the model
    assert list(taught)[-1].finish_reason == "abort"


def test_one_idempotency_key_on_two_models_keeps_both_records(both, web, telemetry):
    client = both(telemetry=telemetry, record_all=True)
    http, key = web(client), {"Idempotency-Key": client.address}
    replies = [http.post("/generate", json={"input_ids": [4], "model": name}, headers=key) for name in ("", "teacher")]
    with TelemetryClient(telemetry) as store:
        # The second record is read first, since it would delete the first as it arrived.
        records = [store.request(reply.json()["meta_info"]["id"], wait=30) for reply in reversed(replies)]
    assert [record.token_ids[0] for record in records] == [20, 10]


def test_metrics_are_labelled_by_model(both, saying):
    client = both(monitoring=MonitoringConfig(metrics_port=0))
    client.generate([[4]], n=3, model="teacher")
    client.pause()
    scrape = Scrape(client.address.metrics)
    assert [scrape("router_output_tokens_total", model=name) for name in ("", "teacher")] == [0, 6]
    assert [scrape("router_workers", model=name, state="paused") for name in ("", "teacher")] == [1, 0]
    assert scrape.text.count("# TYPE rolltap_router_workers ") == 1


def test_the_commands_take_and_show_models(both, teacher):
    address = both().address
    listed = CliRunner().invoke(app, ["workers", "--router", address], env={"COLUMNS": "400"}).stdout
    assert ["teacher", teacher.url, "rolltap", "serving"] in [line.split()[:4] for line in listed.splitlines()]
    assert CliRunner().invoke(app, ["generate", "Hi", "--router", address, "--model", "teacher"]).exit_code == 0
    assert len(teacher.submissions) == 1
    refused = CliRunner().invoke(app, ["generate", "Hi", "--router", address, "--model", "nobody"])
    assert isinstance(refused.exception, NotFoundError)


def test_the_routers_flags_are_split_by_model(tmp_path):
    workers = ["grpc://a:1", "policy=grpc://b:1", "org/big=dns+http://c:1", "org/big=grpc://d:1"]
    options = [
        "org/big:model=lr=1e-5/step:3",
        f"org/big:chat-template={tmp_path}",
        "ref:model=x",
        "ref:tool-parser=none",
    ]
    own, others = split_models("policy", workers, options)
    assert own == ("grpc://a:1", "grpc://b:1")
    assert others == {
        "org/big": OtherModel(("dns+http://c:1", "grpc://d:1"), "lr=1e-5/step:3", tmp_path),
        "ref": OtherModel(model="x", tool_parser="none"),
    }
    config = RouterConfig(own, other_models=others, trust_remote_code=True, tool_parser="hermes")
    assert [config.of_model(name).trust_remote_code for name in (None, "ref", "added")] == [False, True, False]
    assert [config.of_model(name).tool_parser for name in (None, "ref", "added")] == ["hermes", "none", None]


@pytest.mark.parametrize(
    ("workers", "options", "problem"),
    [
        (["a b=grpc://a:1"], [], "cannot name a model 'a b'"),
        ([], ["teacher:template=x"], "a KEY of model, chat-template"),
        ([], ["policy:model=x"], "give --model in place"),
        (["teacher=grpc://a:1"], ["techer:tool-parser=none"], "'techer' needs --worker techer=URL"),
        (["teacher=grpc://a:1"], ["teacher:tool-parser=x"], "unknown --tool-parser 'x'"),
    ],
)
def test_a_wrong_flag_is_named(workers, options, problem):
    with pytest.raises(StartupError, match=problem):
        own, others = split_models("policy", workers, options)
        RouterConfig(own, other_models=others)
