"""A session's audit covers the turns in its samples, and no other attempt."""

import pytest

from rolltap.audit import audit_session
from rolltap.client import Capture, InvalidRequestError, Steer
from tests.audit.planting import load, perturb, sampler, trainers_logprobs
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


@pytest.fixture(scope="module")
def two_turns(client):
    session = client.create_session(extend_after_length=True, capture=Capture(["resid_post"], [0]), temperature=0.5)
    session.chat(after(session.chat(ASKED, seed=1, **OPTIONS)), seed=1, **OPTIONS)
    return session


@pytest.mark.parametrize("with_model", [False, True])
def test_the_trainers_own_logprobs(store, two_turns, tiny_moe, with_model):
    model, [sample] = load(tiny_moe), two_turns.samples()
    right, second = trainers_logprobs(model, sample, 0.5), sample.turns[1].start

    def check(logprobs, samples=sample):
        return audit_session(store, two_turns.id, model if with_model else None, samples=samples, logprobs=logprobs)

    report = check(right)
    assert report.clean and report.logprob_positions == sample.loss_mask.nonzero()[0].tolist()
    assert check([right.tolist()], [sample]).logprob_gaps == report.logprob_gaps

    wrong = right.detach().clone()
    wrong[second + 2] -= 0.1
    report = check(wrong)
    assert (report.first_logprob_position, report.causes[0].kind) == (second + 2, "trainer")
    assert report.verdict.startswith("In turn 1,") and report.logprob_gaps[6] == pytest.approx(-0.1, abs=1e-4)
    for by in (1, -1):
        [cause] = check(right.roll(-by)).causes
        assert (cause.kind, cause.value) == ("logprob_shift", by)
    assert "temperature" in check(trainers_logprobs(model, sample)).verdict

    [cut] = two_turns.samples(max_seq_len=second + 2)
    report = check(right[: second + 2], cut)
    assert report.clean and len(report.logprob_gaps) == 6


def test_logprobs_of_the_wrong_length_are_refused_with_the_cure(store, two_turns):
    [sample] = two_turns.samples()
    right = sample.logprobs.tolist()
    for options, problem in [
        ({"logprobs": right[1:]}, r"token_ids\[1:\], put a 0 in front"),
        ({"logprobs": [*right, 0]}, "remove any padding"),
        ({"logprobs": sample.logprobs[sample.loss_mask > 0]}, "tokens without loss"),
        ({"logprobs": right, "samples": [sample]}, "an array for each of 1 samples"),
        ({"logprobs": right, "samples": None}, "give the samples"),
        ({"logprobs": right, "temperature": 1}, "there is no model"),
        ({}, "give a model"),
    ]:
        with pytest.raises(InvalidRequestError, match=problem):
            audit_session(store, two_turns.id, **{"samples": sample, **options})


def test_logprobs_need_no_records_and_pick_the_weights_that_they_fit(store, client, tiny_moe):
    old, new, session = load(tiny_moe), load(tiny_moe), client.create_session(extend_after_length=True)
    perturb(new.lm_head.weight, 1)
    first = session.chat(ASKED, **OPTIONS)
    client.update_weights(new.state_dict(), version="new")
    try:
        second = session.chat(after(first), **OPTIONS)
    finally:
        client.update_weights(tiny_moe, version="v1")
    [sample] = session.samples()
    for model, version, other in ((old, "v1", second), (new, "new", first)):
        report = audit_session(store, session.id, samples=sample, logprobs=trainers_logprobs(model, sample))
        assert report.clean and (report.weight_version, [*report.turns_left_out]) == (
            version,
            [other.rollout.request_id],
        )
    stale = trainers_logprobs(old, sample)
    assert not audit_session(store, session.id, samples=sample, logprobs=stale, weight_version="new").clean


@pytest.mark.parametrize("with_model", [False, True])
def test_logprobs_that_the_trainer_took_without_the_edits_are_explained(store, client, tiny_moe, with_model):
    model, edits = load(tiny_moe), [Steer("resid_post", 0, vector=range(32), tokens="output")]
    session = client.create_session(max_tokens=6, ignore_eos=True, edits=edits, capture=Capture(["resid_post"], [0]))
    session.chat([{"role": "user", "content": "The fox"}])
    [own] = session.samples()
    logprobs = trainers_logprobs(model, own)
    report = audit_session(store, session.id, model if with_model else None, samples=own, logprobs=logprobs)
    assert (report.clean, [cause.kind for cause in report.causes]) == (False, ["edits"])
