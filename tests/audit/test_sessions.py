"""A session's audit covers the turns in its samples, and no other attempt."""

import pytest

from rolltap.audit import audit_session
from rolltap.client import Capture, InvalidRequestError
from tests.audit.planting import load, sampler
from tests.support.services import eventually

ASKED = [{"role": "user", "content": "The fox"}]
OPTIONS = {"max_tokens": 4, "ignore_eos": True}


@pytest.fixture(scope="module")
def client(tiny_moe, telemetry):
    with sampler(tiny_moe, telemetry) as client:
        yield client


@pytest.fixture
def session(client):
    return client.create_session(extend_after_length=True, capture=Capture(["resid_post"], [0]))


@pytest.fixture
def audited(store, session, tiny_moe):
    def check(recorded):
        """Returns the report, once it is shown to have the same turns as the router's samples."""
        eventually(lambda: len(list(store.requests(session_id=session.id))) == recorded)
        report = audit_session(store, session.id, load(tiny_moe))
        in_samples = {turn.request_id: turn.end - turn.start for each in session.samples() for turn in each.turns}
        assert report.clean and {turn.request_id for turn in report.turns} == in_samples.keys()
        assert len(report.logprob_gaps) == sum(in_samples.values())
        return report

    return check


def after(reply):
    return [*ASKED, reply.message, {"role": "user", "content": "The dog"}]


def test_a_retried_turn_is_left_out_unless_it_was_continued(session, audited):
    continued, retried, _ = (session.chat(ASKED, seed=seed, **OPTIONS) for seed in range(3))
    session.chat(after(continued), **OPTIONS)
    assert audited(4).turns_left_out == {retried.rollout.request_id: "retried"}


def test_an_aborted_turn_is_left_out(session, audited):
    first = session.chat(ASKED, **OPTIONS)
    stream = session.stream_chat(after(first), ignore_eos=True)
    next(stream)
    stream.close()
    assert [*audited(2).turns_left_out.values()] == ["aborted or failed"]


def test_calls_that_overlap_are_all_audited(session, audited):
    stream = session.stream_chat(ASKED, max_tokens=400, ignore_eos=True)
    next(stream)
    session.chat(ASKED, **OPTIONS)
    list(stream)
    assert not audited(2).turns_left_out


def test_given_samples_decide(store, session, tiny_moe):
    for seed in range(2):
        session.chat(ASKED, seed=seed, **OPTIONS)
    model, samples = load(tiny_moe), session.samples(include_retried=True)
    assert len(audit_session(store, session.id, model, samples=samples).turns) == 2
    report = audit_session(store, session.id, model, samples=samples[:1])
    assert report.turns_left_out == {samples[1].turns[0].request_id: "in no sample"}
    with pytest.raises(InvalidRequestError, match="is not of session"):
        audit_session(store, "another", model, samples=samples)
