"""What the telemetry service holds of a router's calls: long, deleted, repeated and scored ones."""

from concurrent.futures import ThreadPoolExecutor
from urllib.request import Request, urlopen

import grpc
import numpy as np
import pytest

from rolltap.client import Capture, Client, NotFoundError
from rolltap.v1.chat_pb2 import ChatRequest
from rolltap.v1.chat_pb2_grpc import ChatServiceStub
from rolltap.v1.generation_pb2 import GenerateRequest, ScoreRequest
from rolltap.v1.generation_pb2_grpc import GenerationServiceStub
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support import reference
from tests.support.canned import CannedWorker
from tests.support.gate import gate
from tests.support.services import eventually, in_process, process
from tests.support.templates import template_path

pytestmark = pytest.mark.slow

HOOK, LAYER = "resid_post", 1
OPTIONS = {"max_tokens": 3, "ignore_eos": True, "capture": Capture([HOOK], [LAYER])}
QUESTION = {"role": "user", "content": "?"}
CHAT = {"chat_template": template_path("qwen3")}


@pytest.fixture
def assert_whole(store, tiny_llama):
    """Checks a rollout's rows against a plain forward pass, as a read and as SQL give them."""

    def check(rollout):
        expected = reference.solo(tiny_llama, rollout.prompt_token_ids, rollout.token_ids).resid_post[LAYER]
        reference.assert_close(store.read(rollout.request_id, HOOK, LAYER, wait=60), expected)
        query = "SELECT vector FROM request_vectors WHERE request_id = {id:String} ORDER BY position"
        reference.assert_close(np.float32(store.sql(query, {"id": rollout.request_id}).column("vector")), expected)

    return check


@pytest.fixture
def stored(store):
    """Gives the ids that a table or view has of the requests since the test began."""
    [(began,)] = store.sql("SELECT now64(6)").rows

    def request_ids(table):
        query = f"SELECT DISTINCT request_id FROM {table} WHERE request_time > {{since:DateTime64(6, 'UTC')}}"
        return set(store.sql(query, {"since": began}).column("request_id"))

    return request_ids


@pytest.fixture
def delayed(stack, telemetry, tiny_llama):
    """A worker whose rows reach the telemetry service only while `is_open`."""

    class Delayed:
        is_open = True

    Delayed.telemetry = stack.enter_context(in_process(gate(telemetry, lambda: Delayed.is_open)))
    config = WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=Delayed.telemetry)
    Delayed.url = f"grpc://{stack.enter_context(in_process(serve(config))).address}"
    yield Delayed
    Delayed.is_open = True


def take_turn(session, messages, **options):
    """Goes on from the last choice."""
    reply = session.chat([*messages, QUESTION], **OPTIONS | options)
    messages += QUESTION, reply.choices[-1].message
    return reply.choices[-1].rollout


def test_a_turns_record_does_not_grow_with_the_turns_before_it(stack, connect, tiny_llama, store):
    names = [f"hook{number}" for number in range(128)]
    worker = stack.enter_context(in_process(CannedWorker(tiny_llama, hooks=names).listening()))
    session, messages = connect(worker, **CHAT).create_session(extend_after_length=True), []
    turns = [take_turn(session, messages, capture=Capture(names)) for _ in range(110)]
    record = store.request(turns[-1].request_id, wait=30)
    assert record.shared["hook7", 0] == [range(len(turns[-2].prompt_token_ids) + len(turns[-2].token_ids) - 1)]
    query = "SELECT length(header) + byteSize(series) FROM requests FINAL WHERE session_id = {id:String} ORDER BY turn"
    sizes = [size for (size,) in store.sql(query, {"id": session.id}).rows]
    assert len(sizes) == 110
    assert sizes[-1] < 1.01 * sizes[20]


def test_a_logit_bias_over_the_whole_vocabulary_is_recorded(stack, connect, tiny_llama, store):
    worker = stack.enter_context(in_process(CannedWorker(tiny_llama, vocab_size=150_000).listening()))
    bias = {token: -np.inf if token % 2 else token / 1000 for token in range(150_000)}
    [rollout] = connect(worker, record_all=True).generate([[1]], max_tokens=2, logit_bias=bias)
    assert store.request(rollout.request_id, wait=30).sampling == {"max_tokens": 2, "logit_bias": bias}


def test_a_turn_reads_whole_after_a_branch_a_deletion_and_another_router(
    connect, torch_worker, store, assert_whole, tmp_path
):
    first, second = (connect(torch_worker, data_dir=tmp_path, **CHAT) for _ in range(2))
    session, messages = first.create_session(extend_after_length=True), []
    earlier = [take_turn(session, messages, n=2) for _ in range(2)]
    take_turn(session, list(messages))  # a branch that goes nowhere
    last = take_turn(second.session(session.id), messages)
    assert_whole(last)
    assert store.request(last.request_id).shared[HOOK, LAYER] == [range(len(earlier[1].prompt_token_ids) + 2)]
    store.delete({turn.request_id for turn in session.turns()} - {last.request_id})
    assert_whole(last)


def test_a_deleted_session_stays_gone_and_its_later_turns_are_whole(connect, delayed, store, stored, assert_whole):
    session, messages = (
        connect(delayed, telemetry=delayed.telemetry, **CHAT).create_session(extend_after_length=True),
        [],
    )
    assert_whole(take_turn(session, messages))
    delayed.is_open = False
    late = take_turn(session, [], n=2)
    store.delete(session_id=session.id)
    delayed.is_open = True
    later = take_turn(session, messages)
    assert_whole(later)
    assert stored("requests") == stored("activations") == {later.request_id}
    assert [each.request_id for each in store.requests(session_id=session.id)] == [later.request_id]
    with pytest.raises(NotFoundError):
        store.read(late.request_id, HOOK, LAYER, start=0, end=1)


def test_a_request_deleted_before_its_rows_arrive_leaves_only_what_is_shared(
    connect, delayed, store, stored, assert_whole
):
    client = connect(delayed)
    delayed.is_open = False
    [alone], (first, second) = (client.generate([[5, 6, 7]], n=n, **OPTIONS) for n in (1, 2))
    store.request(second.request_id, wait=60)
    store.delete([alone.request_id, first.request_id])
    delayed.is_open = True
    assert_whole(second)
    assert stored("requests") == {second.request_id}
    assert stored("activations") == {first.request_id, second.request_id}


def test_a_turn_under_way_keeps_the_rows_that_it_shares(connect, torch_worker, store, stored, assert_whole):
    client = connect(torch_worker, **CHAT)
    session, messages = client.create_session(extend_after_length=True), []
    assert_whole(first := take_turn(session, messages))
    client.pause()
    with ThreadPoolExecutor() as pool:
        try:
            call = pool.submit(take_turn, session, messages)
            eventually(lambda: stored("links"))
            assert store.delete([first.request_id]) == 1
        finally:
            client.resume()
        assert_whole(call.result())


def test_a_turn_after_a_deleted_one_captures_its_prefix_again(connect, torch_worker, store, assert_whole):
    session, messages = connect(torch_worker, **CHAT).create_session(extend_after_length=True), []
    store.delete([take_turn(session, messages).request_id])
    for _ in range(2):
        assert_whole(take_turn(session, messages))


@pytest.mark.parametrize("kind", ["generate", "score", "chat"])
def test_a_repeated_call_counts_once_and_another_request_with_its_key_counts_too(
    stack, connect, torch_worker, store, stored, kind
):
    channel = stack.enter_context(grpc.insecure_channel(connect(torch_worker, **CHAT).address))

    def call(text):
        common = {"capture": {"hooks": [HOOK], "layers": [LAYER]}, "idempotency_key": f"key of {kind}"}
        sampled, prompt = {"n": 2, "sampling": {"max_tokens": 3}, **common}, {"text": text}
        if kind == "chat":
            replies = ChatServiceStub(channel).Chat(ChatRequest(messages=[{**QUESTION, "content": text}], **sampled))
            chunks = [chunk.rollout for reply in replies for chunk in reply.chunks]
        else:
            stub, items = GenerationServiceStub(channel), [{"prompt": prompt, "completion": prompt}]
            replies = (
                stub.Score(ScoreRequest(items=items, **common))
                if kind == "score"
                else stub.Generate(GenerateRequest(prompts=[prompt], **sampled))
            )
            chunks = [chunk for reply in replies for chunk in reply.chunks]
        request_ids = {chunk.request_id for chunk in chunks} - {""}
        for request_id in request_ids:
            store.read(request_id, HOOK, LAYER, wait=60)
        return request_ids

    call("one")
    kept = call("two") | call("one")
    assert stored("requests") == stored("tokens") == stored("request_norms") == kept
    assert stored("norms") <= kept


def test_a_repeated_http_call_counts_once(connect, torch_worker, stored):
    url = f"http://{connect(torch_worker, record_all=True, http_port=0).address.http}/v1/completions"
    request = Request(url, b'{"prompt": "a", "max_tokens": 2}', {"Idempotency-Key": "k"})
    urlopen(request).close()
    first = eventually(lambda: stored("requests"))
    urlopen(request).close()
    second = eventually(lambda: stored("requests") - first)
    assert stored("requests") == second


def test_a_turn_that_broke_and_was_repeated_counts_once(connect, torch_worker, stored, assert_whole):
    session = connect(torch_worker, **CHAT).create_session()
    options = OPTIONS | {"max_tokens": 100, "idempotency_key": "key"}
    pieces = session.stream_chat([QUESTION], **options)
    next(pieces)
    pieces.close()
    eventually(lambda: stored("requests"))
    delivered = session.chat([QUESTION], **options).rollout
    assert_whole(delivered)
    eventually(lambda: stored("requests") == stored("norms") == {delivered.request_id})


@pytest.mark.slow
def test_rollouts_count_once_when_the_router_is_killed_in_their_call(
    stack, tiny_llama, telemetry, store, stored, tmp_path
):
    config = WorkerConfig(tiny_llama, port=0, device="cpu", telemetry=telemetry, max_running=2)
    worker = stack.enter_context(in_process(serve(config)))
    flags = "--worker", f"grpc://{worker.address}", "--telemetry", telemetry, "--http-port", 0, "--data-dir", tmp_path
    doomed = stack.enter_context(process("router", *flags))
    client, pool = stack.enter_context(Client(doomed.address, retry_seconds=120)), ThreadPoolExecutor()
    call = pool.submit(client.generate, [[3 + n, 4] for n in range(20)], n=2, **OPTIONS | {"max_tokens": 60})
    eventually(lambda: stored("requests"))
    doomed.process.kill()
    assert not call.done()
    stack.enter_context(process("router", *flags, port=doomed.address.rpartition(":")[2]))
    delivered = {rollout.request_id for rollout in call.result()}
    for request_id in delivered:
        store.read(request_id, HOOK, LAYER, wait=60)
    assert stored("requests") == stored("norms") == delivered


def test_scored_tokens_do_not_count_as_sampled(connect, torch_worker, store):
    client = connect(torch_worker, record_all=True)
    [sampled] = client.generate([[5, 6]], max_tokens=4, ignore_eos=True)
    [scored] = client.score([[5, 6]], [[7, 8, 9]], capture=OPTIONS["capture"])
    since = min(store.request(each.request_id, wait=60).request_time for each in (sampled, scored))
    ids = {"ids": [sampled.request_id, scored.request_id]}
    query = "SELECT {} FROM tokens WHERE request_id IN {{ids:Array(String)}}"
    assert store.sql(query.format("countIf(sampled), avg(logprob)"), ids).rows == [
        (4, pytest.approx(sampled.logprobs.mean()))
    ]
    assert store.sql(query.format("avg(scored_logprob)"), ids).rows == [(pytest.approx(scored.logprobs.mean()),)]
    assert [each.request_id for each in store.requests(since=since, weight_version="default")] == ids["ids"][:1]
    both = store.requests(since=since, weight_version="default", include_scored=True)
    assert [each.scored for each in both] == [True, False]
