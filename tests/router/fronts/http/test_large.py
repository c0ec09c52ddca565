"""Large bodies and replies, which are read and built in pieces, mean what small ones do."""

import gzip
import json
import re
import threading

import httpx2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rolltap.router.fronts.http import bodies, lazy_json, token_lists
from rolltap.router.fronts.http.miles import sample_reader
from rolltap.router.fronts.http.openai import logprobs
from rolltap.router.model import long_texts
from tests.router.fronts.http.wire import ask, bodies_of, prompt_of, refusal_of
from tests.support.models import tiny_tokenizer

REPLAY = {"return_sampling_mask": True, "top_k": 5, "return_routed_experts": True, "return_indexer_topk": True}
FLAT = {"return_flat_raw_output_top_logprobs": True, "return_flat_raw_sampling_mask": True}
CANDIDATES = {
    "chat": {"top_logprobs": 3, "n": 2, "return_token_ids": True, **REPLAY},
    "completions": {"logprobs": 3, "n": 2, **REPLAY, "sampling_logprobs_mode": "support"},
    "responses": {"top_logprobs": 3, "include": ["message.output_text.logprobs"], **REPLAY},
    "generate": {"top_logprobs_num": 3, "sampling_params": {"top_k": 5, "n": 2}}
    | {name: value for name, value in REPLAY.items() if name != "top_k"},
}


def without_ids(body):
    return re.sub(r'[0-9a-f]{32}|"created(_at)?": \d+', "", json.dumps(body))


@pytest.mark.parametrize("route", CANDIDATES)
@pytest.mark.parametrize("options", [{}, FLAT, {"stream": True}], ids=["nested", "flat", "streamed"])
def test_a_reply_in_pieces_equals_the_whole_reply(client, worker, monkeypatch, route, options):
    def reply():
        response = ask(client, route, **CANDIDATES[route], **options)
        events = bodies_of(response)
        if route == "generate" and "stream" in options:  # how many chunks share an event varies
            events = [event for event in events if event["meta_info"]["finish_reason"]]
        return sorted(map(without_ids, events)), "Content-Length" in response.headers

    worker.says = "A fine reply, number {}.<|im_end|>"
    whole, has_length = reply()
    assert has_length == ("stream" not in options)
    monkeypatch.setattr(lazy_json, "_PIECE_COST", 7)
    monkeypatch.setattr(lazy_json, "_BASE64_BYTES", 6)
    assert reply() == (whole, False)


def test_long_logprobs_are_built_off_the_event_loop_and_a_fault_cuts_the_connection(client, worker, monkeypatch):
    def template(*token):
        threads.add(threading.current_thread().name)
        return original(*token)

    threads, original, worker.script = set(), logprobs._template, None
    monkeypatch.setattr(logprobs, "_template", template)
    [body] = bodies_of(ask(client, "chat", top_logprobs=128, max_tokens=100))
    assert [len(entry["top_logprobs"]) for entry in body["choices"][0]["logprobs"]["content"]] == [128] * 100
    assert threads == {"replies_0"}
    original = None
    with pytest.raises(httpx2.TransportError):
        ask(client, "chat", top_logprobs=128, max_tokens=100)


@pytest.mark.parametrize("body", [{}, {"max_seq_len": 30}, {"include": ["top_logprobs"]}])
def test_samples_that_are_read_again_for_each_tensor_are_the_same_file(client, monkeypatch, body):
    session = client.create_session(routed_experts=True, indexer_topk=True, top_logprobs=3)
    first = [{"role": "user", "content": "Hi"}]
    first.append(session.chat(first).message)
    for question in ("Why?", "Why not?"):
        session.chat([*first, {"role": "user", "content": question}])
    kept = client.http.post(f"/sessions/{session.id}/samples", json=body).raise_for_status().content
    monkeypatch.setattr(sample_reader, "KEPT_BYTES", 100)
    assert client.http.post(f"/sessions/{session.id}/samples", json=body).content == kept


@given(st.text("[[[]]],,,0112 -.", max_size=14) | st.lists(st.lists(st.integers(-1, 1 << 31), max_size=4)).map(str))
def test_token_lists_are_read_as_json_reads_them_or_not_at_all(value):
    text = f'{{"ids": [{value}], "more": [[1]]}}'.encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(token_lists, "_SLICE_BYTES", 1)
        for candidate in (text, f'{{"ids": {value}}}'.encode()):
            if found := token_lists.find_token_lists(candidate, "ids"):
                place, arrays = found
                lists = arrays.tolist() if isinstance(arrays, np.ndarray) else [each.tolist() for each in arrays]
                assert lists == json.loads(candidate[place])


def test_a_large_body_gives_the_same_prompts_and_refusals(client, worker, monkeypatch):
    monkeypatch.setattr(bodies, "_LARGE_BYTES", 0)
    monkeypatch.setattr(token_lists, "_SLICE_BYTES", 4)
    monkeypatch.setattr("rolltap.serving.rpc.size_limits.MAX_JSON_PARTS", 30)
    monkeypatch.setattr("rolltap.serving.rpc.size_limits.MAX_FIELDS", 30)  # only ids that become arrays may pass this
    ids = list(range(5, 50))
    for route, fields, prompts in [
        ("generate", {"text": None, "input_ids": [ids, [7]]}, [ids, [7]]),
        ("generate", {"text": None, "input_ids": ids}, [ids]),
        ("completions", {"prompt": [ids, ids[1:]]}, [ids, ids[1:]]),
        ("completions", {"prompt": ids}, [ids]),
        ("chat", {"input_ids": ids}, [ids]),
        ("chat", {"metadata": {"input_ids": [9]}, "input_ids": [8]}, [[8]]),
    ]:
        worker.submissions.clear()
        bodies_of(ask(client, route, **fields))
        assert list(map(prompt_of, worker.submissions)) == prompts
    for bad in ([1, 2.0], [1, 1 << 31], [[1], [2]], [1, True]):
        assert "input_ids" in refusal_of(ask(client, "chat", input_ids=bad))
    assert "has over 30 values" in refusal_of(ask(client, "chat", metadata={"numbers": ids}))


def test_a_body_without_a_length_is_read_up_to_the_limit(client, monkeypatch):
    body = json.dumps({"text": "Hi"}).encode() + b" " * 600_000
    forms = [{"content": [body]}, {"content": gzip.compress(body), "headers": {"Content-Encoding": "gzip"}}]
    assert [client.http.post("/generate", **form).status_code for form in forms] == [200, 200]
    monkeypatch.setattr(bodies, "MAX_REQUEST_BYTES", 500_000)
    assert [client.http.post("/generate", **form).status_code for form in forms] == [413, 413]


def test_a_long_text_is_refused_without_being_tokenized_whole(serve, canned, monkeypatch):
    monkeypatch.setattr(long_texts, "LONG_CHARACTERS", 5000)
    monkeypatch.setattr(long_texts, "_SLICE_CHARACTERS", 2000)
    worker = canned(context_length=8000)
    client, fits, too_long = serve(worker), "The quick brown fox. " * 400, "q" * 60_000
    bodies_of(ask(client, "generate", text=fits))
    assert prompt_of(worker.submissions[0]) == tiny_tokenizer().encode(fits)

    session, history = client.create_session(extend_after_length=True), [{"role": "user", "content": "Hi"}]
    history.append(session.chat(history).message)
    message = {"role": "user", "content": too_long}
    for response in (
        ask(client, "generate", text=too_long),
        ask(client, "chat", messages=[message]),
        ask(client, "chat", session, messages=[*history, message]),
    ):  # after tokenizing it whole, the refusal would give its number of tokens
        assert re.search(r"length is 8000 tokens, and 600\d\d characters cannot fit", refusal_of(response))


def test_tokens_that_mean_something_in_json_or_in_a_template_stay_text(client, worker):
    worker.says = '%¦b¦"¦\\¦\0¦}<|im_end|>'
    [body] = bodies_of(ask(client, "chat", top_logprobs=2))
    entries = body["choices"][0]["logprobs"]["content"][:6]
    assert [(entry["token"], entry["bytes"]) for entry in entries] == [(each, [ord(each)]) for each in '%b"\\\0}']
