"""Two agents of one harness send the same prompt, one after the other."""

import pytest

from tests.router.sessions.script import trained, user


@pytest.mark.parametrize(("keep", "kept"), [(False, ["B"]), (True, ["A", "B"])])
def test_both_are_kept_if_the_session_asks(client, replica, worker, keep, kept):
    session = client.create_session(keep_repeated_prompts=keep)
    for name in "ABB":  # the last call repeats its key, so it is a real retry
        worker.says = f"{name}<|im_end|>"
        session.chat([user("Review this")], idempotency_key=name)
    assert [trained(sample)[0][0] for sample in replica().samples(session.id)] == kept


@pytest.mark.parametrize("strict", [False, True])
def test_agents_that_got_equal_replies_continue_a_turn_each(client, strict):
    session = client.create_session(keep_repeated_prompts=True, strict_matching=strict)
    replies = [session.chat([user("Hi")]) for _ in range(2)]
    for reply in replies:
        session.chat([user("Hi"), reply.message, user("Go on")])
    samples = session.samples()
    assert [len(trained(sample)) for sample in samples] == [2, 2]
    assert {sample.turns[0].request_id for sample in samples} == {reply.rollout.request_id for reply in replies}
