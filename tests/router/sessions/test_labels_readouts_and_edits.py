"""Labels, readouts and edits over a session's turns, and its rewards on their way to the telemetry service."""

import asyncio
import shutil

import numpy as np
import pytest

from rolltap.client import Capture, Client, InvalidRequestError, RolltapError, pad_samples
from rolltap.router import app
from rolltap.router.generation.recorder import Recorder
from rolltap.router.sessions.exchange import add_turns
from rolltap.router.sessions.tree import Tree
from rolltap.v1.session_store_pb2 import StoredEntry
from tests.router.probing import probe, steer
from tests.router.sessions.script import TOKENIZER, converse, user
from tests.support.models import spell
from tests.support.services import eventually
from tests.support.valkey import free_port


@pytest.fixture
def worker(probing):
    worker = probing(hooks=["resid_post"])
    worker.script = lambda *_: spell(TOKENIZER, "Fine.<|im_end|>")
    return worker


@pytest.fixture
def client(replica, inbox):
    return replica(telemetry=inbox.address)


def windows(submission):
    return [(edit.tokens, edit.start, edit.end or None) for edit in submission.edits]


def test_a_turns_labels_override_the_sessions_and_are_part_of_its_call(client, inbox):
    session = client.create_session(labels={"run": "a", "step": 1})
    reply = session.chat([user("Hi")], labels={"step": 2}, idempotency_key="k")
    assert inbox.record(reply.rollout.request_id).labels == {"run": "a", "step": "2"}
    for other in ({"labels": {"step": 3}}, {"labels": {"step": 2}, "edits": [steer()]}):
        with pytest.raises(InvalidRequestError, match="another request"):
            session.chat([user("Hi")], idempotency_key="k", **other)


def test_a_sample_has_every_turns_readouts_and_nan_elsewhere(client):
    session = client.create_session(readouts=[probe(weight=[[2, 0], [3, 0]])])
    messages, _ = converse(session, 1)
    reply, again = (session.chat([*messages, user("And?")], readouts=["entropy"], idempotency_key="k") for _ in "12")
    np.testing.assert_equal(again.rollout.readouts, reply.rollout.readouts)
    [sample] = session.samples()
    sampled = np.where(sample.loss_mask, sample.token_ids, np.nan)
    entropy = np.where(np.arange(len(sampled)) >= sample.turns[1].start, sampled, np.nan)
    np.testing.assert_equal(sample.readouts, {"p": np.outer(sampled, [2, 3]), "entropy": entropy})

    [cut] = session.samples(max_seq_len=sample.turns[0].end - 1)
    converse(plain := client.create_session(), 1)
    batch = pad_samples([sample, cut, *plain.samples()])
    np.testing.assert_equal(batch.readouts["p"][0], sample.readouts["p"])
    np.testing.assert_equal(np.isfinite(batch.readouts["p"][1, :, 0]), batch.loss_mask[1])
    assert np.isnan(batch.readouts["p"][2]).all()
    with pytest.raises(InvalidRequestError, match="give it another name"):
        session.chat(messages[:1], readouts=[probe()])


def test_a_full_size_probe_is_stored_once_and_any_replica_uses_it(replica, worker, tmp_path):
    weight = np.random.default_rng(0).standard_normal((256, 8192), np.float32)
    created = [replica().create_session(readouts=[probe(weight=weight)], idempotency_key="k") for _ in "12"]
    session = replica().session(created[0].id)
    _, replies = converse(session, 3)
    np.testing.assert_equal(
        replies[2].rollout.readouts["p"], np.outer(np.float32(replies[2].rollout.token_ids), weight[:, 0])
    )
    assert (created[1].id, len(worker.sent)) == (session.id, 1)
    assert sum(path.stat().st_size > weight.nbytes for path in tmp_path.rglob("array-*")) == 1
    assert sum(path.stat().st_size for path in tmp_path.rglob("*.sqlite*")) < weight.nbytes / 4


def test_the_sessions_windows_divide_at_its_first_prompt_and_rows_are_shared(client, worker, inbox):
    edits = [steer(tokens="prompt"), steer(2, tokens="output"), steer(3, tokens="prompt", start=5000)]
    session = client.create_session(edits=edits, capture=Capture(["resid_post"]), routed_experts=True)
    _, replies = converse(session, 3)
    first = len(replies[0].rollout.prompt_token_ids)
    assert [windows(each) for each in worker.submissions] == [[(0, 0, first), (0, first, None)]] * 3
    assert [bool(each.capture_start) for each in worker.submissions] == [False, True, True]
    assert windows(inbox.record(replies[2].rollout.request_id)) == windows(worker.submissions[2])


def test_a_turn_shares_rows_only_if_it_edits_the_earlier_positions_as_they_were(client, worker):
    session, messages = client.create_session(capture=Capture(["resid_post"])), []
    for edits in ([], [steer(tokens="output")], [], [steer()], [steer()], [steer(2)]):
        messages.append(user("Again"))
        messages.append(session.chat(messages, edits=edits).message)
    assert [bool(each.capture_start) for each in worker.submissions] == [False, True, False, False, True, False]


@pytest.mark.parametrize("settings", [{"routed_experts": True}, {"lock_sampling": True}])
def test_other_edits_are_refused_beside_expert_rows_or_locked_sampling(client, settings):
    messages, _ = converse(session := client.create_session(edits=[steer()], **settings), 1)
    with pytest.raises(InvalidRequestError) as refusal:
        session.chat([*messages, user("And?")], edits=[steer(2)])
    assert refusal.value.field == "edits"


def test_the_rewards_of_recorded_sessions_reach_telemetry(client, inbox):
    plain, late, labelled = client.create_session(), client.create_session(), client.create_session(labels={"a": 1})
    for session in (plain, late):
        _, [reply] = converse(session, 1)
        session.annotate(reward=1)
        session.annotate(reward=2, request_id=reply.rollout.request_id)
    converse(late, 2, labels={"a": 1})
    labelled.annotate(metadata={"no": "reward"})
    labelled.annotate(reward=0)
    eventually(lambda: len(inbox.scores) == 3)
    assert {(each.session_id, each.request_id, each.name, each.value) for each in inbox.scores} == {
        (late.id, "", "reward", 1),
        (late.id, reply.rollout.request_id, "reward", 2),
        (labelled.id, "", "reward", 0),
    }


def test_earlier_rewards_reach_telemetry_though_the_first_recorded_turn_is_cancelled(client, inbox, monkeypatch):
    async def cancelled(*_):
        turn.cancel()
        await asyncio.sleep(0)

    def note_task(*given):
        nonlocal turn
        turn = asyncio.current_task()
        return add_turns(*given)

    session, turn = client.create_session(), None
    session.annotate(reward=1)
    monkeypatch.setattr("rolltap.router.sessions.turns.add_turns", note_task)
    monkeypatch.setattr(Recorder, "note_stored_turn", cancelled)
    with Client(client.address, retry_seconds=0) as once, pytest.raises(RolltapError):
        once.session(session.id).chat([user("Hi")], labels={"a": 1}, timeout=2)
    assert [each.value for each in eventually(lambda: inbox.scores)] == [1]


def test_an_acknowledged_reward_outlives_its_router(monkeypatch, replica, inbox, tmp_path):
    monkeypatch.setattr(app, "_FLUSH_TIMEOUT", 0)
    session = replica(telemetry=f"127.0.0.1:{free_port()}").create_session(labels={"a": 1})
    for reward in (3, 1, 2):
        session.annotate(reward=reward)
    shutil.copytree(tmp_path / "spool", tmp_path / "next" / "spool")
    replica(telemetry=inbox.address, data_dir=tmp_path / "next")
    eventually(lambda: len(inbox.scores) == 3)
    assert [each.value for each in sorted(inbox.scores, key=lambda each: each.time.ToNanoseconds())] == [3, 1, 2]


def test_a_later_reward_is_later_even_from_a_replica_whose_clock_is_behind():
    tree, times = Tree("", b""), []
    for seconds in (100, 50):
        tree.add(StoredEntry(annotation={"reward": 1}, time={"seconds": seconds}).SerializeToString())
        times.append(tree.reward_times[""])
    assert 100_000_000 == times[0] < times[1]
