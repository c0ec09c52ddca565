"""What Miles and slime do to a router in a training step, replayed over HTTP."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx2
import pytest
from aiohttp import web

from rolltap.serving.auth.access import Access
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.shared.requests import FIELDS
from tests.router.fronts.http.miles.test_routes import fetch, talk, user
from tests.router.fronts.http.wire import ask, choices_of, prompt_of
from tests.support.models import tiny_tokenizer
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang

# As slime sends it under its default flags.
BODY = {
    "input_ids": [5, 6],
    "return_logprob": True,
    "sampling_params": {
        **{"temperature": 1.0, "top_p": 1.0, "top_k": -1, "max_new_tokens": 4, "stop": None, "stop_token_ids": None},
        **{"skip_special_tokens": False, "no_stop_trim": True, "spaces_between_special_tokens": False},
    },
}
NO_THINKING = "<think>\n\n</think>\n\n"


def listed(client, prefix=""):
    urls = [worker["url"] for worker in client.http.get(f"{prefix}/workers").json()["workers"]]
    assert urls == client.http.get(f"{prefix}/list_workers").json()["urls"]
    return urls


def abort_as_miles_does(client):
    for url in listed(client):
        httpx2.post(f"{url}/abort_request", json={"abort_all": True}, trust_env=False, timeout=60).raise_for_status()


def test_the_list_has_only_urls_that_take_an_abort(serve, worker, stack, tiny_llama):
    alive = stack.enter_context(in_process(FakeSglang(tiny_llama).listening()))
    with ExitStack() as own:
        dying = own.enter_context(in_process(FakeSglang(tiny_llama).listening()))
        client = serve(worker, alive, dying, health_interval=3600, model_name="policy")
        assert listed(client) == [client.url, *sorted([alive.url, dying.url])]
    assert listed(client) == [client.url, alive.url]
    assert listed(client, "/models/policy") == [f"{client.url}/models/policy", alive.url]
    abort_as_miles_does(client)
    keyed = serve(alive, engine_token="key")
    assert listed(keyed) == [keyed.url]


def test_an_abort_at_the_listed_urls_reaches_the_routers_queue(client, worker):
    def load():
        [own] = client.http.get("/v1/loads?include=core").json()["loads"]
        return own["num_running_reqs"], own["num_waiting_reqs"]

    worker.description.capabilities.max_running = 1
    client.add_worker(worker.url)
    worker.held = True
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(client.http.post, "/generate", json=BODY) for _ in range(6)]
        eventually(lambda: load() == (2, 4))
        abort_as_miles_does(client)
        assert {call.result().json()["meta_info"]["finish_reason"]["type"] for call in calls} == {"abort"}
    assert (load(), len(worker.submissions)) == ((0, 0), 2)


def test_calls_wait_out_a_load_on_an_engine_that_was_paused_directly(serve, stack, tiny_llama):
    @web.middleware
    async def silent_in_a_load(request, handler):
        while loading and request.path == "/server_info":
            await asyncio.sleep(0.01)
        return await handler(request)

    def after_checks(count):
        seen = server.paths.count("ready")
        eventually(lambda: server.paths.count("ready") >= seen + count)

    loading, server = False, FakeSglang(tiny_llama)
    stack.enter_context(in_process(server.listening(middlewares=[silent_in_a_load])))
    client = serve(server, health_interval=0.01)
    server.pause = "retract"
    after_checks(2)
    loading = True
    with ThreadPoolExecutor(1) as pool:
        call = pool.submit(client.http.post, "/generate", json=BODY)
        after_checks(5)
        assert (call.done(), client.workers()[0].state) == (False, "paused")
        loading, server.version, server.pause = False, "2", None
        assert call.result().json()["meta_info"]["weight_version"] == "2"


def test_a_router_with_no_token_listens_beyond_loopback_only_when_told_to():
    with pytest.raises(StartupError, match="--allow-unauthenticated"):
        Access().check_host("0.0.0.0")
    Access(allow_unauthenticated=True).check_host("0.0.0.0")


def test_the_routers_template_variables_hold_in_every_turn_unless_a_request_sets_them(serve, worker):
    def last_prompt():
        return tiny_tokenizer().decode(prompt_of(worker.submissions[-1]))

    client = serve(worker, chat_template_kwargs='{"enable_thinking": false}')
    talk(session := client.create_session(), "a", "b")
    assert last_prompt().endswith(NO_THINKING) and last_prompt().count(NO_THINKING) == 2
    assert len(session.samples()) == 1
    for fields, thinks in (({}, False), ({"enable_thinking": True}, True)):
        choices_of(client, "chat", **fields)
        assert last_prompt().endswith(NO_THINKING) != thinks


@pytest.mark.parametrize("text", ["{", "[]", '{"messages": []}'])
def test_bad_template_variables_stop_the_start(serve, worker, text):
    with pytest.raises(StartupError, match="--chat-template-kwargs"):
        serve(worker, chat_template_kwargs=text)


def test_records_follow_the_latest_branch(client):
    def asked(query=""):
        records = client.http.get(f"/sessions/{session.id}{query}").json()["records"]
        return [record["request"]["messages"][-1]["content"] for record in records]

    session = client.create_session()
    assert asked() == []
    history = talk(session, "a", "b", "c")
    session.chat(history[:-1])
    assert asked() == ["a", "b", "c"]
    session.chat([*history[:2], user("other")])
    assert (asked(), asked("?all=true")) == (["a", "other"], ["a", "b", "c", "c", "other"])


def test_return_logprob_on_chat_gives_the_logprobs(client):
    session = client.create_session()
    [named], [usual] = (choices_of(client, "chat", session, **{name: True}) for name in ("return_logprob", "logprobs"))
    assert named["logprobs"] == usual["logprobs"] and named["logprobs"]["content"]


def test_a_developer_message_in_mid_session_is_in_the_prompt(client, worker):
    history = talk(session := client.create_session(), "a")
    assert ask(client, "chat", session, messages=[*history, {"role": "developer", "content": "Stop"}]).is_success
    assert "<|im_start|>system\nStop<|im_end|>" in tiny_tokenizer().decode(prompt_of(worker.submissions[-1]))


def test_the_flag_gives_weight_versions_as_spans(serve, worker):
    client = serve(worker, miles_weight_spans=True)
    talk(session := client.create_session(), "a", "b")
    [sample] = session.samples()
    version = sample.weight_versions[0].version
    spans = [[{"version": version, "abs_start": turn.start, "abs_end": turn.end}] for turn in sample.turns]
    tensors, meta = fetch(client, session)
    assert meta["samples"][0]["weight_versions"] == spans
    assert sorted(tensors) == ["loss_mask.0", "rollout_log_probs.0", "tokens.0"]


def test_a_steps_extra_key_keeps_its_cached_prefixes_apart(client, worker):
    def salt(route, session=None, **fields):
        ask(client, route, session, **fields).raise_for_status()
        return worker.submissions[-1].cache_salt

    worker.description.capabilities.fields.extend(FIELDS)
    client.add_worker(worker.url)
    session = client.session(client.http.post("/sessions", json={"extra_key": "train:7"}).json()["session_id"])
    assert salt("generate", extra_key="train:7") == salt("chat", extra_key="train:7") == salt("chat", session) != ""
    assert salt("chat", session, cache_salt="own") == salt("chat", client.create_session(cache_salt="own")) == "own"
    assert len({salt("generate", cache_salt=a, extra_key=b) for a, b in [("a", "bc"), ("ab", "c"), ("a", "")]}) == 3
    assert client.http.post("/sessions", json={"extra_key": "x" * 1025}).status_code == 400
    first, again = (client.http.post(f"/sessions/{session.id}/samples", json={"collection_id": "c"}) for _ in range(2))
    assert first.raise_for_status().content == again.content
