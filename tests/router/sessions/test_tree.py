"""Where turns attach, and what they leave behind."""

import copy
import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from rolltap.client import ConflictError, DeadlineError, InvalidRequestError, NotFoundError, RolltapError
from rolltap.v1.generation_pb2 import FINISH_REASON_ABORT
from tests.router.sessions.script import CALL, TOKENIZER, TOOLS, continues, converse, trained, user
from tests.support.services import eventually


def test_sampled_ids_stay_where_the_template_would_strip_and_retokenize(client, worker):
    worker.says = "<think>t¦h¦e</think>t¦h¦e<|im_end|>"
    session = client.create_session()
    _, replies = converse(session, 3)
    assert replies[0].rollout.token_ids.tolist() != TOKENIZER.encode(worker.says.replace("¦", ""))
    assert continues(replies[1], replies[0])
    assert continues(replies[2], replies[1])
    [sample] = session.samples()
    said = "<|im_start|>assistant\n<think>the</think>the<|im_end|>"
    assert TOKENIZER.decode(sample.token_ids) == "\n".join(
        f"<|im_start|>user\nQuestion {turn}<|im_end|>\n{said}" for turn in range(3)
    )
    assert [turn.request_id for turn in sample.turns] == [reply.rollout.request_id for reply in replies]


def test_the_same_first_message_twice_gives_one_sample(client):
    session = client.create_session()
    first, second = (session.chat([user("Hi")]).rollout.request_id for _ in range(2))
    assert [sample.turns[0].request_id for sample in session.samples()] == [second]
    assert [sample.turns[0].request_id for sample in session.samples(include_retried=True)] == [first, second]


def test_a_retried_attempt_with_children_survives(client, worker):
    session = client.create_session()
    messages, _ = converse(session, 2)
    worker.says = "Other.<|im_end|>"
    session.chat(messages[:1])
    assert [trained(sample) for sample in session.samples()] == [["Fine.<|im_end|>"] * 2, ["Other.<|im_end|>"]]


def test_choices_are_siblings_and_a_shared_turn_is_trained_once(client, worker):
    session = client.create_session()
    messages, _ = converse(session, 1)
    worker.says = "{}<|im_end|>"
    choices = session.chat([*messages, user("Pick")], n=3).choices
    session.chat([*messages, user("Pick"), choices[1].message, user("Go on")])
    samples = session.samples()
    assert [[text[:-10] for text in trained(sample)] for sample in samples] == [["Fine.", "0"], ["2"], ["1", "0"]]
    shared = samples[0].turns[0]
    assert samples[1].logprobs[shared.start : shared.end].all()
    assert len({sample.logprobs[: shared.end].tobytes() for sample in samples}) == 1


@pytest.mark.parametrize("history", ["tree", "linear"])
def test_concurrent_turns_on_two_replicas_are_all_kept(replica, worker, history):
    clients = [replica(history=history), replica(history=history)]
    session = clients[0].create_session()
    messages, _ = converse(session, 1)
    worker.held = True
    with ThreadPoolExecutor(6) as pool:
        calls = [pool.submit(clients[i % 2].session(session.id).chat, [*messages, user("Same")]) for i in range(6)]
        eventually(lambda: len(worker.running) == 6)
        worker.held = False
    assert {s.turns[1].request_id for s in session.samples()} == {call.result().rollout.request_id for call in calls}


def test_linear_history_allows_a_retry_and_refuses_deeper_divergence(replica):
    session = replica(history="linear").create_session()
    messages, _ = converse(session, 3)
    session.chat(messages[:5])
    for diverged in (messages[:3], [user("Another start")]):
        with pytest.raises(ConflictError, match="--history linear"):
            session.chat(diverged)
    assert [len(sample.turns) for sample in session.samples()] == [3]


def reserialized(message):
    function = message["tool_calls"][0]["function"]
    function["arguments"] = json.dumps({"a": "é", "b": 1}, indent=1)


ALTERATIONS = [
    reserialized,
    lambda message: message.pop("reasoning_content"),
    lambda message: message.update(content="\n"),
    lambda message: message["tool_calls"][0].update(id="mine"),
]


@pytest.mark.parametrize("alter", ALTERATIONS)
def test_what_agents_do_to_history_still_matches_unless_strict(client, worker, alter):
    worker.says = CALL
    for strict in (False, True):
        session = client.create_session(strict_matching=strict)
        first = session.chat([user("Hi")], tools=TOOLS)
        altered = copy.deepcopy(first.message)
        alter(altered)

        def answer(message, session=session):
            return session.chat([user("Hi"), message, {"role": "tool", "content": "7"}], tools=TOOLS)

        assert continues(answer({**first.message, "content": None}), first)
        if strict:
            with pytest.raises(ConflictError) as caught:
                answer(altered)
            assert (caught.value.reason, caught.value.field) == ("HISTORY_DIVERGED", "messages[1]")
        else:
            assert continues(answer(altered), first)


@pytest.mark.parametrize("edit", [{"content": "Edited."}, {"reasoning_content": "Edited."}])
def test_an_edited_reply_is_context_and_not_trained(client, edit):
    session = client.create_session()
    messages, _ = converse(session, 2)
    session.chat([*messages[:3], {**messages[3], **edit}, user("Next")])
    assert [(len(sample.turns), len(trained(sample))) for sample in session.samples()] == [(2, 2), (2, 1)]


def test_choices_that_say_the_same_are_told_apart_by_reasoning_or_call_ids(client, worker):
    session = client.create_session()
    worker.says = CALL.replace("Hm.", "{}")
    choices = session.chat([user("Hi")], n=3, tools=TOOLS).choices
    assert len(choices) == 3
    for choice in choices:
        without_ids = [{**call, "id": ""} for call in choice.message["tool_calls"]]
        for change in ({"reasoning_content": None}, {"tool_calls": without_ids}):
            assert continues(session.chat([user("Hi"), choice.message | change, user("On")], tools=TOOLS), choice)


def test_new_tools_start_a_new_root_and_a_new_thinking_mode_does_not(client):
    session = client.create_session()
    messages, [first] = converse(session, 1)
    assert continues(session.chat([*messages, user("a")], chat_template_kwargs={"enable_thinking": False}), first)
    assert "<tools>" in TOKENIZER.decode(session.chat([*messages, user("a")], tools=TOOLS).rollout.prompt_token_ids)
    assert continues(session.chat([*messages, user("b")]), first)


def test_a_turn_that_ends_on_a_second_end_token_keeps_its_ids(client, worker):
    worker.says = "Bye<|endoftext|>"
    session = client.create_session()
    converse(session, 2)
    [sample] = session.samples()
    assert "Bye<|endoftext|><|im_end|>\n<|im_start|>user" in TOKENIZER.decode(sample.token_ids)
    assert TOKENIZER.decode(sample.token_ids[sample.loss_mask == 1]) == worker.says * 2


def test_a_turn_cut_inside_reasoning_is_retried_or_closed_without_loss(client, worker):
    worker.says = "<think>Let me"
    refusing, allowing = client.create_session(), client.create_session(extend_after_length=True)
    with pytest.raises(ConflictError, match="extend_after_length") as caught:
        converse(refusing, 2)
    assert (caught.value.reason, caught.value.field) == ("TURN_CUT_OFF", "messages[1]")
    assert converse(refusing, 1)[0][1] == {"role": "assistant", "content": "", "reasoning_content": "Let me"}
    assert len(refusing.samples()) == 1

    converse(allowing, 2)
    [sample] = allowing.samples()
    assert "Let me</think><|im_end|>\n<|im_start|>user" in TOKENIZER.decode(sample.token_ids)
    assert TOKENIZER.decode(sample.token_ids[sample.loss_mask == 1]) == worker.says * 2


def test_a_turn_that_does_not_finish_changes_nothing(client, worker):
    session = client.create_session()
    with pytest.raises(InvalidRequestError, match="top_logprobs"):
        session.chat([user("Hi")], temperature=0.1, top_logprobs=129)
    worker.ending = FINISH_REASON_ABORT
    assert session.chat([user("Hi")], temperature=0.2).rollout.finish_reason == "abort"
    worker.ending, worker.held = None, True
    stream = session.stream_chat([user("Hi")], temperature=0.3)
    assert next(stream).message["content"] == "F"  # while the rollout is still running
    stream.close()
    with pytest.raises(DeadlineError):
        session.chat([user("Hi")], temperature=0.4, timeout=0.3)
    eventually(lambda: not worker.running)
    worker.held, worker.tamper = False, lambda _, arrays: {"token_ids": arrays["token_ids"]}
    with pytest.raises(RolltapError, match="logprobs is missing"):
        session.chat([user("Hi")], temperature=0.5)
    assert (session.turns(), session.samples()) == ([], [])


def test_a_streamed_turn_is_stored_before_its_last_piece(replica):
    session, other = replica().create_session(), replica()
    last_pieces = (piece for piece in session.stream_chat([user("Hi")], n=2) if piece.rollout.finish_reason)
    stored = [
        piece.rollout.request_id in [turn.request_id for turn in other.session(session.id).turns()]
        for piece in last_pieces
    ]
    assert stored == [True, True]
    assert len(session.samples()) == 2


def test_a_repeated_key_returns_the_first_result(replica, worker):
    session = replica().create_session(routed_experts=True, top_logprobs=2, top_k=3, sampling_mask="support")
    messages, _ = converse(session, 1)
    worker.says, worker.weight_version = CALL, lambda token: f"v{token // 20}"
    options = {"messages": [*messages, user("Go")], "n": 2, "tools": TOOLS, "idempotency_key": "k"}
    worker.held = True
    with ThreadPoolExecutor() as pool:
        sessions = [session, session, replica().session(session.id)]
        calls = [pool.submit(each.chat, **options) for each in sessions]
        eventually(lambda: len(worker.running) == 4)  # each replica runs it once
        worker.held = False
    replies = [call.result() for call in calls] + [replica().session(session.id).chat(**options)]

    def everything(choice):
        values = {**vars(choice.rollout), "sampling_mask": None, **vars(choice.rollout.sampling_mask)}
        return choice.message, {name: v.tolist() if hasattr(v, "tolist") else v for name, v in values.items()}

    assert all(list(map(everything, reply.choices)) == list(map(everything, replies[0].choices)) for reply in replies)
    assert (len(worker.submissions), len(session.turns())) == (3, 3)
    with pytest.raises(InvalidRequestError, match="idempotency_key"):
        session.chat(**options, max_tokens=1)


def test_a_session_deleted_in_mid_turn_stays_deleted(client, worker):
    session = client.create_session()
    worker.held = True
    stream = session.stream_chat([user("Hi")])
    next(stream)
    session.delete()
    worker.held = False
    with pytest.raises(NotFoundError):
        list(stream)
    assert not list(client.sessions())


@pytest.mark.parametrize(("flag", "limit"), [("turns", 2), ("tokens", 80)])
def test_a_full_session_names_its_limit_and_keeps_what_it_has(replica, flag, limit):
    session = replica(**{f"max_session_{flag}": limit}).create_session()
    with pytest.raises(ConflictError, match=f"--max-session-{flag}"):
        converse(session, 10)
    assert len(session.samples()[0].turns) >= 2


def test_one_aborted_choice_aborts_the_turn(client, worker):
    worker.script = lambda _, sample: [2] if sample else [70, 71, 2]
    worker.held = True
    session = client.create_session()
    stream = session.stream_chat([user("Hi")], n=2)
    client.abort(next(stream).rollout.request_id)
    assert [piece.rollout.finish_reason for piece in stream] == ["abort", "abort"]
    assert not session.turns()


def test_a_late_sibling_cannot_lock_out_a_linear_sessions_main_line(replica, worker):
    session = replica(history="linear").create_session()
    worker.held = True
    late = session.stream_chat([user("Late")])
    next(late)
    worker.says = "<|im_end|>"  # one token, so these turns end while that one is held
    messages, _ = converse(session, 2)
    worker.held = False
    with pytest.raises(ConflictError):
        list(late)
    session.chat([*messages, user("On")])
    assert [len(sample.turns) for sample in session.samples()] == [3]
