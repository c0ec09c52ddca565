import pytest

from rolltap.client import InvalidRequestError
from rolltap.worker.backends.shared.requests import FIELDS
from tests.router.sessions.script import converse, user
from tests.support.templates import template_path

AGENTS_OWN = {
    **{"temperature": 0, "top_k": 3, "top_p": 0.5, "min_p": 0.1, "seed": 7, "min_tokens": 2, "ignore_eos": True},
    **{"repetition_penalty": 1.5, "frequency_penalty": 1, "presence_penalty": 1, "logit_bias": {5: 1.0}},
}


def drawn_with(submission):
    """The options that say how the worker draws tokens."""
    return {field.name: value for field, value in submission.sampling.ListFields() if field.name in AGENTS_OWN}


@pytest.mark.parametrize("settings", [{"temperature": 0.7, "top_k": 20}, {}, {"evaluation": True, "top_p": 0.9}])
def test_a_turn_samples_as_if_it_had_set_nothing(client, replica, worker, settings):
    converse(client.create_session(seed=1, **settings), 2)
    locked = client.create_session(lock_sampling=True, seed=1, **settings)
    converse(replica().session(locked.id), 2, **AGENTS_OWN)
    drawn = list(map(drawn_with, worker.submissions))
    assert drawn[2:] == drawn[:2]
    assert drawn[3].get("temperature", 1) == settings.get("temperature", 1)


def test_a_turn_may_end_sooner_but_not_later(client):
    session = client.create_session(lock_sampling=True, max_tokens=3)
    lengths = [len(session.chat([user("Hi")], max_tokens=limit).rollout.token_ids) for limit in (2, 100, None)]
    assert lengths == [2, 3, 3]
    assert session.chat([user("Hi")], stop=["i"]).message["content"] == "F"
    with pytest.raises(InvalidRequestError, match="max_tokens"):
        session.chat([user("Hi")], max_tokens=0)


def test_a_short_turn_caps_the_sessions_least_length(canned, connect):
    worker = canned(fields=sorted(FIELDS))
    client = connect(worker, chat_template=template_path("qwen3"))
    client.create_session(lock_sampling=True, min_tokens=4).chat([user("Hi")], max_tokens=2)
    assert worker.submissions[0].sampling.min_tokens == 2  # a stock server refuses more than max_tokens


def test_an_engine_option_cannot_go_around_the_lock(client, worker):
    session = client.create_session(lock_sampling=True)
    for options in ({"top_p": 0.5}, {"sampling_params": {"top_p": 0.5}}):
        with pytest.raises(InvalidRequestError, match="lock_sampling") as caught:
            session.chat([user("Hi")], engine_options=options)
        assert caught.value.field == f"engine_options[{next(iter(options))}]"
    assert not worker.submissions
    assert session.chat([user("Hi")], engine_options={"priority": 0}).message["content"] == "Fine."
