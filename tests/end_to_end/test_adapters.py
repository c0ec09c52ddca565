"""LoRA adapters through the router, on real workers, compared with PEFT's own forward pass."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import httpx2
import numpy as np
import pytest
from peft import get_peft_model_state_dict

from rolltap._wire.errors import error
from rolltap.audit import weight_check
from rolltap.client import AdapterWeights, Capture, ConflictError, InvalidRequestError, NotFoundError, UnavailableError
from rolltap.v1.fleet_pb2 import RemoveAdapterRequest
from rolltap.v1.fleet_pb2_grpc import FleetServiceStub
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from rolltap.worker.rpc.updates import Updates
from tests.support import reference
from tests.support.models import tiny_adapter, tiny_model, tiny_peft_model
from tests.support.services import eventually, in_process
from tests.support.templates import template_path
from tests.support.valkey import free_port

PROMPT = list(range(40, 60))
CHAT = {"chat_template": template_path("qwen3")}


@pytest.fixture(autouse=True)
def no_wait_for_replicas(monkeypatch, request):
    if "replica" not in request.node.name:
        monkeypatch.setattr("rolltap.router.control.weight_updates.SPREAD_SECONDS", 0)


@pytest.fixture(scope="module")
def adapters(tmp_path_factory, tiny_llama):
    return [tiny_adapter(tmp_path_factory.mktemp("lora"), tiny_llama, seed) for seed in (0, 1)]


@contextmanager
def running_worker(model, port=0, **settings):
    with in_process(serve(WorkerConfig(model, port=port, device="cpu", kv_cache_mb=1, **settings))) as server:
        yield f"grpc://{server.address}"


@pytest.fixture
def worker(stack, tiny_llama):
    return lambda **settings: stack.enter_context(running_worker(tiny_llama, **settings))


def assert_serves(client, name, folder, version, order, **options):
    """Every worker of a round-robin router serves `folder`. Returns the update's id."""
    ids = set()
    for _ in client.workers():
        [rollout] = client.generate([PROMPT], model=name, max_tokens=3, **options)
        assert_exact(folder, rollout.prompt_token_ids, rollout.token_ids, rollout.logprobs)
        [span] = rollout.weight_versions
        assert (span.version, span.update_order) == (version, order)
        ids.add(span.update_id)
    [update_id] = ids
    return update_id


def assert_exact(folder, prompt, token_ids, logprobs):
    reference.assert_logprobs(reference.solo(folder, prompt, token_ids).logprobs(), token_ids, np.array(logprobs))


def test_an_adapter_has_its_own_versions_from_its_load_to_its_removal(connect, worker, tiny_llama, adapters):
    urls = [worker(), worker()]
    client = connect(*urls, policy="round_robin")
    first = client.update_weights(adapters[0], version="step-1", adapter="policy")
    assert assert_serves(client, "policy", adapters[0], "step-1", 1) == first.update_id

    model = tiny_peft_model(tiny_llama, seed=1).eval()
    check = weight_check(model, PROMPT)
    second = client.update_weights(model, version="step-2", adapter="policy", check=check)
    assert assert_serves(client, "policy", adapters[1], "step-2", 2, weight_version="step-2") == second.update_id
    with pytest.raises(ConflictError, match="failed the check"):
        client.update_weights(adapters[0], version="step-3", adapter="policy", check=check)
    with pytest.raises(ConflictError, match="step-2"):
        client.generate([PROMPT], model="policy", weight_version=first.update_id)
    assert_serves(client, None, tiny_llama, "0", 0)
    [listed] = client.adapters()
    assert (listed.name, listed.weight_version, listed.update_id) == ("policy", "step-2", second.update_id)
    assert listed.workers == sorted(urls)

    assert [result.error for result in client.remove_adapter("policy")] == [None, None]
    assert client.adapters() == client.remove_adapter("policy") == []
    with pytest.raises(NotFoundError, match="has been removed"):
        client.generate([PROMPT], model="policy")
    with pytest.raises(NotFoundError, match="no adapter 'other'"):
        client.remove_adapter("other")
    weights = AdapterWeights(model.peft_config["default"], get_peft_model_state_dict(model))
    client.update_weights(weights, version="again", adapter="policy")
    assert_serves(client, "policy", adapters[1], "again", 4)  # the removal also covers update 3, which failed


def test_what_is_not_plain_lora_or_has_a_wrong_name_is_refused(connect, worker, tiny_llama, adapters):
    client = connect(worker())
    client.update_weights(adapters[0], version="1", adapter="policy")
    for weights, options, problem in [
        (tiny_peft_model(tiny_llama, use_dora=True), {"adapter": "policy"}, "use_dora"),
        (tiny_peft_model(tiny_llama, modules_to_save=["norm"]), {"adapter": "policy"}, "modules_to_save"),
        (tiny_peft_model(tiny_llama, target_modules=["embed_tokens"]), {"adapter": "policy"}, "lora_embedding"),
        (tiny_peft_model(tiny_llama), {}, "give it a name"),
        (adapters[1], {}, "holds a PEFT adapter"),
        (adapters[1], {"adapter": tiny_llama}, "is the name of a model"),
        (adapters[1], {"adapter": "a\nb"}, "printable"),
        ({}, {"adapter": "policy"}, "must be a PEFT folder"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            client.update_weights(weights, version="2", **options)
    with pytest.raises(NotFoundError, match="is an adapter"):
        client.update_weights(tiny_llama, version="2", model="policy")
    assert_serves(client, "policy", adapters[0], "1", 1)


def test_new_base_weights_give_the_adapter_a_new_id(connect, worker, adapters, tmp_path):
    client, base = connect(worker()), tiny_model(tmp_path / "base", seed=1)
    before = client.update_weights(adapters[0], version="1", adapter="policy").update_id
    client.update_weights(base, version="base-1")
    after = assert_serves(client, "policy", tiny_adapter(tmp_path / "lora", base), "1", 1)
    assert before != after == client.adapters()[0].update_id
    with pytest.raises(ConflictError):
        client.generate([PROMPT], model="policy", weight_version=before)


def test_new_and_restarted_workers_catch_up_before_they_get_adapter_requests(
    connect, worker, tiny_llama, adapters, tmp_path
):
    port, folder = free_port(), shutil.copytree(adapters[0], tmp_path / "lora")
    with running_worker(tiny_llama, port) as url:
        client = connect(url, policy="round_robin")
        client.update_weights(folder, version="1", adapter="saved")
        client.update_weights(tiny_peft_model(tiny_llama, seed=1), version="1", adapter="streamed")
        peer = client.add_worker(worker()).url
        eventually(lambda: all(len(adapter.workers) == 2 for adapter in client.adapters()))
        assert_serves(client, "streamed", adapters[1], "1", 1)
        client.remove_worker(peer)
    eventually(lambda: client.workers()[0].state == "down")
    with running_worker(tiny_llama, port):
        eventually(lambda: client.workers()[0].state == "serving")
        assert_serves(client, "saved", adapters[0], "1", 1)
        with pytest.raises(UnavailableError, match="cannot get the adapter 'streamed': no folder or peer"):
            client.generate([PROMPT], model="streamed")
        assert_serves(client, None, tiny_llama, "0", 0)

        client.remove_adapter("saved")
        client.add_worker(peer)  # it still has both adapters
        eventually(lambda: len(client.adapters()[0].workers) == 2)
        assert [adapter.name for adapter in client.adapters()] == ["streamed"]
        assert_serves(client, "streamed", adapters[1], "1", 1)
        eventually(lambda: not client.remove_adapter("saved"))


def test_a_replica_follows_and_a_router_with_a_new_store_learns_from_the_workers(connect, worker, adapters, tmp_path):
    url = worker()
    one, other = (connect(url, data_dir=tmp_path) for _ in range(2))
    one.update_weights(adapters[0], version="1", adapter="policy")
    other.adapters()
    assert_serves(other, "policy", adapters[0], "1", 1)
    other.update_weights(adapters[1], version="2", adapter="policy")
    assert_serves(one, "policy", adapters[1], "2", 2, weight_version="2")
    assert_serves(connect(url), "policy", adapters[1], "2", 2)


def test_a_request_that_waits_in_a_pause_fails_if_its_adapter_is_removed(connect, worker, adapters):
    client = connect(worker())
    client.update_weights(adapters[0], version="1", adapter="policy")
    client.pause()
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.generate, [PROMPT], model="policy")
        client.remove_adapter("policy")
        with pytest.raises(NotFoundError):
            waiting.result()


def test_a_removal_that_every_worker_fails_is_an_error_in_any_language(connect, worker, adapters, monkeypatch):
    async def refuse(*_):
        raise error("WORKER_FAILED", "the engine cannot unload it")

    client = connect(worker())
    client.update_weights(adapters[0], version="1", adapter="policy")
    monkeypatch.setattr(Updates, "remove_adapter", refuse)
    with grpc.insecure_channel(client.address) as channel, pytest.raises(grpc.RpcError, match="cannot unload it"):
        FleetServiceStub(channel).RemoveAdapter(RemoveAdapterRequest(adapter="policy"))
    assert client.adapters() == []


def test_a_session_keeps_its_adapter_and_shares_no_rows_with_a_replaced_version(
    connect, worker, adapters, telemetry, store
):
    client = connect(worker(telemetry=telemetry), http_port=0, **CHAT)
    client.update_weights(adapters[0], version="1", adapter="policy")
    session = client.create_session(model="policy", capture=Capture(["resid_post"], [1]), extend_after_length=True)
    url, messages = f"http://{client.address.http}/sessions/{session.id}/v1/chat/completions", []

    def take_turn():
        messages.append({"role": "user", "content": "Go on."})
        reply = httpx2.post(
            url, json={"model": "gpt-4o", "messages": messages, "max_tokens": 3, "seed": 1}, trust_env=False
        )
        if reply.is_success:
            messages.append(reply.json()["choices"][0]["message"])
        return reply.status_code

    assert take_turn() == take_turn() == 200
    client.update_weights(adapters[1], version="2", adapter="policy")
    assert take_turn() == 200
    client.remove_adapter("policy")
    assert take_turn() == 404
    [sample] = session.samples()
    assert [span.version for span in sample.weight_versions] == ["1", "1", "2"]
    for turn, folder, shares in zip(sample.turns, [0, 0, 1], [False, True, False], strict=True):
        rows, record = store.read(turn.request_id, "resid_post", 1, wait=60), store.request(turn.request_id)
        assert (record.adapter, bool(record.shared["resid_post", 1])) == ("policy", shares)
        reference.assert_close(
            rows, reference.solo(adapters[folder], record.prompt_token_ids, record.token_ids).resid_post[1]
        )
        assert {span.version for span in store.weight_versions(turn.request_id, "resid_post", 1)} == {str(folder + 1)}
    assert {summary.adapter for summary in store.requests(session_id=session.id)} == {"policy"}
    in_sql = store.sql(f"SELECT DISTINCT adapter FROM requests WHERE session_id = '{session.id}'")
    assert in_sql.rows == [("policy",)]


def test_an_agent_cannot_move_its_session_to_other_weights(connect, worker, tiny_llama, adapters):
    client = connect(worker(), http_port=0, **CHAT)
    for name, folder in zip("ab", adapters, strict=True):
        client.update_weights(folder, version=name, adapter=name)
    for own, sent, folder in [(None, "a", tiny_llama), ("a", "b", adapters[0]), ("b", tiny_llama, adapters[1])]:
        session = client.create_session(model=own)
        body = {"model": sent, "messages": [{"role": "user", "content": "Hi."}], "max_tokens": 3}
        url = f"http://{client.address.http}/sessions/{session.id}/v1/chat/completions"
        httpx2.post(url, json=body, trust_env=False).raise_for_status()
        [sample] = session.samples()
        start = int(np.argmax(sample.loss_mask))
        assert_exact(folder, sample.token_ids[:start], sample.token_ids[start:], sample.logprobs[start:])


def test_rows_are_recomputed_with_the_adapter(connect, worker, adapters, telemetry, store):
    sampler = worker()
    client = connect(sampler, worker(telemetry=telemetry), policy="round_robin")
    client.update_weights(adapters[0], version="1", adapter="policy")
    capture, samplers = Capture(["resid_post"], [1], allow_recompute=True), set()
    for _ in range(2):
        [rollout] = client.generate([PROMPT], model="policy", max_tokens=3, capture=capture)
        rows = store.read(rollout.request_id, "resid_post", 1, wait=60)
        reference.assert_close(rows, reference.solo(adapters[0], PROMPT, rollout.token_ids).resid_post[1])
        samplers.add(store.request(rollout.request_id).workers[0])
    assert sampler in samplers


def test_the_engines_routes_load_and_unload_for_the_fleet(connect, worker, tiny_llama, adapters, stack):
    client = connect(worker(max_adapters=3), worker(max_adapter_rank=8), http_port=0, policy="round_robin")
    http = stack.enter_context(httpx2.Client(base_url=f"http://{client.address.http}", trust_env=False))

    def post(path, status=200, **body):
        reply = http.post(path, json=body)
        assert reply.status_code == status, reply.text
        return reply

    def complete(name, status=200):
        post("/v1/completions", status, model=name, prompt=PROMPT, max_tokens=1)

    def generate(status=200, **body):
        return post(
            "/generate", status, input_ids=PROMPT, sampling_params={"max_new_tokens": 3}, return_logprob=True, **body
        )

    info = http.get("/server_info?config_format=json").json()
    assert info["vllm_config"]["lora_config"] == {"max_lora_rank": 8, "max_loras": 3}
    complete("any name")
    generate(404, lora_path="a")
    assert "added" in post("/v1/load_lora_adapter", lora_name="a", lora_path=adapters[0]).text
    post("/v1/load_lora_adapter", 400, lora_name="a", lora_path=adapters[1])
    post("/v1/load_lora_adapter", lora_name="a", lora_path=adapters[1], load_inplace=True)
    assert_serves(client, "a", adapters[1], "a", 2)
    post("/load_lora_adapter", lora_name="b", lora_path=adapters[1])
    loaded = post("/load_lora_adapter", lora_name="b", lora_path=adapters[0]).json()
    assert (loaded["success"], loaded["loaded_adapters"]) == (True, {"a": adapters[1], "b": adapters[0]})
    assert not post("/load_lora_adapter", 400, lora_name="c", lora_path=tiny_llama).json()["success"]
    assert [each["id"] for each in http.get("/v1/models").json()["data"]] == [tiny_llama, "a", "b"]
    logprobs, token_ids, _ = zip(*generate(lora_path="b").json()["meta_info"]["output_token_logprobs"], strict=True)
    assert_exact(adapters[0], PROMPT, list(token_ids), logprobs)
    generate(400, lora_path=["a", "b"])
    complete("a")
    complete("any name", 404)

    post("/v1/unload_lora_adapter", lora_name="a")
    post("/v1/unload_lora_adapter", 404, lora_name="a")
    assert post("/unload_lora_adapter", lora_name="b").json()["loaded_adapters"] == {}
    complete("a", 404)
    generate(404, lora_path="b")
    complete("any name")
