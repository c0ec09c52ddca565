"""A sample's arrays line up with its tokens."""

import math

import numpy as np
import pytest

from rolltap.client import InvalidRequestError, NotFoundError, pad_samples
from rolltap.router.sessions import part_codec
from rolltap.router.store import open_store
from tests.router.sessions.script import converse, user
from tests.support.canned import canned_rows
from tests.support.services import run

REPLAY = {"top_k": 5, "routed_experts": True, "indexer_topk": True}


@pytest.mark.parametrize("mode", ["selected", "support"])
def test_every_array_lines_up_and_is_cut_alike(client, worker, mode):
    worker.weight_version = lambda _: f"v{len(worker.submissions)}"
    session = client.create_session(sampling_mask=mode, **REPLAY)
    messages, rollouts = [], []
    for k in (2, None, 4):
        reply = session.chat([*messages, user("Hi")], top_logprobs=k)
        messages += [user("Hi"), reply.message]
        rollouts.append(reply.rollout)

    tokens = np.concatenate([rollouts[-1].prompt_token_ids, rollouts[-1].token_ids])
    loss, logprobs = np.zeros(len(tokens), int), np.zeros(len(tokens), np.float32)
    top_ids, top = np.full((len(tokens), 4), -1), np.full((len(tokens), 4), -math.inf)
    spans = [(len(r.prompt_token_ids), len(r.prompt_token_ids) + len(r.token_ids)) for r in rollouts]
    for rollout, (start, end) in zip(rollouts, spans, strict=True):
        loss[start:end], logprobs[start:end] = 1, rollout.logprobs
        if rollout.top_logprobs is not None:
            k = rollout.top_logprobs.shape[1]
            top_ids[start:end, :k], top[start:end, :k] = rollout.top_token_ids, rollout.top_logprobs

    for limit in [None, *range(1, len(tokens) + 2)]:
        [sample] = session.samples(max_seq_len=limit)
        n = min(limit or len(tokens), len(tokens))
        whole = {"token_ids": tokens, "loss_mask": loss, "logprobs": logprobs, "top_token_ids": top_ids}
        for name, expected in {**whole, "top_logprobs": top}.items():
            np.testing.assert_array_equal(getattr(sample, name), expected[:n])
        for rows in (sample.routed_experts, sample.indexer_topk):
            np.testing.assert_array_equal(rows, canned_rows(tokens[: n - 1]))
        mask, sizes = sample.sampling_mask, ((tokens % 3 + 1) * loss)[:n]
        assert (np.diff(mask.offsets).tolist(), mask.ids.tolist()) == (
            sizes.tolist(),
            tokens[:n].repeat(sizes).tolist(),
        )
        np.testing.assert_array_equal(-mask.logprobs, mask.ids if mode == "support" else (tokens * loss)[:n])
        cut = [(start, min(end, n)) for start, end in spans if start < n]
        assert [(turn.start, turn.end) for turn in sample.turns] == cut
        assert sample.weight_versions == [(f"v{turn + 1}", *span) for turn, span in enumerate(cut)]
        assert sample.truncated == (n < len(tokens))


def test_fifty_turns_send_and_store_each_expert_row_once(client, tmp_path):
    session = client.create_session(routed_experts=True)
    messages, replies = converse(session, 50)
    choices = session.chat([*messages, user("Last")], n=3).choices
    rollouts = [reply.rollout for reply in replies] + [choices[0].rollout]
    sample = session.samples()[0]
    np.testing.assert_array_equal(sample.routed_experts, canned_rows(sample.token_ids[:-1]))
    np.testing.assert_array_equal(np.concatenate([r.routed_experts for r in rollouts]), sample.routed_experts)

    async def stored_rows():
        names = [turn.request_id for turn in turns] + [part_codec.prompt_part(r.request_id) for r in rollouts]
        async with open_store(tmp_path, None, 3600) as store:
            return sum(
                [len((await part_codec.load_part(store, session.id, name))[0]["routed_experts"]) for name in names]
            )

    turns = session.turns()
    own_rows = sum(len(choice.rollout.token_ids) - 1 for choice in choices[1:])
    assert run(stored_rows()) == len(sample.routed_experts) + own_rows


def test_a_sample_larger_than_a_message_arrives_whole(client):
    session = client.create_session(top_logprobs=128, routed_experts=True)
    session.chat([user("1 " * 30_000)])
    [sample] = session.samples()
    assert sample.top_logprobs.shape == (len(sample.token_ids), 128)
    assert sample.top_logprobs.nbytes > 16 << 20
    np.testing.assert_array_equal(sample.routed_experts, canned_rows(sample.token_ids[:-1]))


def test_the_deepest_annotation_wins(client, worker):
    worker.says = "{}<|im_end|>"
    session = client.create_session(metadata={"task": 1, "note": "session"})
    assert session.samples() == []
    choices = session.chat([user("Hi")], n=3).choices
    assert [sample.reward for sample in session.samples()] == [None] * 3
    session.annotate(reward=np.float32(1), metadata={"note": "turn"}, request_id=choices[1].rollout.request_id)
    session.annotate(reward=5)
    session.annotate(reward=0)
    assert [(sample.reward, sample.metadata["note"]) for sample in session.samples()] == [
        (0, "session"),
        (1, "turn"),
        (0, "session"),
    ]
    with pytest.raises(NotFoundError, match="no turn"):
        session.annotate(reward=1, request_id="other")
    with pytest.raises(InvalidRequestError, match="reward"):
        session.annotate(reward=math.nan)


@pytest.mark.parametrize("mode", ["selected", "support"])
def test_padding_keeps_each_sample_and_adds_nothing_that_trains(client, mode):
    sessions = [client.create_session(sampling_mask=mode, top_logprobs=k, **REPLAY) for k in (2, 3)]
    for session, turns in zip(sessions, (1, 2), strict=True):
        converse(session, turns)
    sessions[1].annotate(reward=2)
    samples = [session.samples()[0] for session in sessions]
    batch = pad_samples(samples, pad_token_id=7, length=100)
    np.testing.assert_array_equal(batch.rewards, [math.nan, 2])
    assert (batch.top_logprobs.shape, batch.routed_experts.shape) == ((2, 100, 3), (2, 99, 3, 2))
    for row, sample in enumerate(samples):
        n, k = sample.top_logprobs.shape
        for name, padding in {"token_ids": 7, "loss_mask": 0, "logprobs": 0}.items():
            assert getattr(batch, name)[row].tolist() == [*getattr(sample, name), *[padding] * (100 - n)]
        assert batch.attention_mask[row].tolist() == [1] * n + [0] * (100 - n)
        np.testing.assert_array_equal(batch.top_logprobs[row, :n, :k], sample.top_logprobs)
        np.testing.assert_array_equal(batch.routed_experts[row, : n - 1], sample.routed_experts)
        assert (batch.routed_experts[row, n - 1 :] == -1).all()
    mask, sampled = batch.sampling_mask, (batch.token_ids * batch.loss_mask).ravel()
    np.testing.assert_array_equal(sampled.repeat(np.diff(mask.offsets)), mask.ids)
    np.testing.assert_array_equal(-mask.logprobs, mask.ids if mode == "support" else sampled)

    plain = client.create_session()
    converse(plain, 1)
    with pytest.raises(InvalidRequestError, match=r"samples\[2\]"):
        pad_samples(samples + plain.samples())
    with pytest.raises(InvalidRequestError, match="max_seq_len"):
        pad_samples(samples, length=5)
