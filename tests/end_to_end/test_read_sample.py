"""A sample's activations, against one forward pass over its tokens."""

from dataclasses import replace

import pytest

from rolltap.client import Capture, Client, InvalidRequestError, NotFoundError
from tests.support.activations import assert_same, narrowed, solo_activations
from tests.support.canned import router

pytestmark = pytest.mark.slow

SITES = [("resid_post", 2), ("attn_pattern", 2), ("token_ids", None)]
ALL = Capture([hook for hook, _ in SITES], [2])


@pytest.fixture(scope="module")
def client(moe_worker, telemetry):
    with router(moe_worker, telemetry=telemetry) as address, Client(address) as client:
        yield client


@pytest.fixture
def check(store, tiny_moe):
    def compare(sample, sites=SITES, start=None, end=None):
        solo = solo_activations(tiny_moe, sample.token_ids)
        for hook, layer in sites:
            expected = narrowed(hook, solo[hook, layer], start, len(sample.token_ids) - 1 if end is None else end)
            assert_same(store.read_sample(sample, hook, layer, start=start, end=end, wait=3600), expected, hook)

    return compare


def talk(client, *captures):
    """A turn for each capture. Returns the session and its one sample."""
    session, messages = client.create_session(extend_after_length=True, max_tokens=4, ignore_eos=True, seed=1), []
    for capture in captures:
        messages.append({"role": "user", "content": "Go"})
        messages.append(session.chat(messages, capture=capture).message)
    [sample] = session.samples()
    return session, sample


def test_branches_and_retries_each_get_their_own_rows(client, store, check):
    session = client.create_session(extend_after_length=True, max_tokens=4, ignore_eos=True, capture=ALL)
    history = [{"role": "user", "content": "Hi"}]
    history.append(session.chat(history, n=2, seed=1).choices[1].message)
    for seed, question in enumerate(["Why?", "Why?", "And then?"]):
        session.chat([*history, {"role": "user", "content": question}], seed=seed)
    samples = session.samples(include_retried=True)
    assert [len(sample.turns) for sample in samples] == [1, 2, 2, 2]
    for sample in samples:
        check(sample)
        for turn in sample.turns:
            assert store.request(turn.request_id, wait=60).parent_request_id == turn.parent_request_id


def test_a_sample_cut_anywhere_has_a_row_for_all_but_its_last_token(client, store, check):
    session, whole = talk(client, ALL, ALL)
    first, second = whole.turns
    for length in (1, 3, first.start + 1, first.end, first.end + 1, second.start, second.start + 2):
        check(session.samples(max_seq_len=length)[0])
    check(whole, start=first.start, end=second.start + 1)
    assert_same(store.read_sample(whole, "blocks.2.hook_resid_post"), store.read_sample(whole, "resid_post", 2))


def test_a_later_turn_supplies_what_an_earlier_one_did_not_capture(client, check):
    check(talk(client, None, Capture(["embed"]), ALL)[1])


def test_turns_with_different_windows_are_joined_but_for_attention(client, store, check):
    _, sample = talk(client, replace(ALL, tokens=range(6)), replace(ALL, tokens=range(4, 1000)))
    check(sample, [("resid_post", 2)])
    check(sample, start=4)
    with pytest.raises(NotFoundError, match="attention must come from one turn"):
        store.read_sample(sample, "attn_pattern", 2)


def test_a_position_comes_from_the_earliest_turn_that_has_it(client, store):
    _, sample = talk(client, Capture(["embed"], dtype="float16"), Capture(["embed"]))
    edge = sample.turns[0].end - 1
    assert store.read_sample(sample, "embed", end=edge, wait=60).dtype == "float16"
    assert store.read_sample(sample, "embed", start=edge, wait=60).dtype == "float32"
    with pytest.raises(InvalidRequestError, match=rf"\[0, {edge}\) have rows of float16"):
        store.read_sample(sample, "embed")


def test_positions_that_no_turn_captured_are_named_without_waiting(client, store, check):
    output = replace(ALL, tokens="output")
    _, sample = talk(client, output, output, None)
    first, second, third = sample.turns
    check(sample, start=second.start, end=second.end - 1)
    with pytest.raises(NotFoundError) as caught:
        store.read_sample(sample, "resid_post", 2, wait=3600)
    gaps = f"[0, {first.start}), [{first.end - 1}, {second.start}), [{second.end - 1}, {third.end - 1})"
    assert (caught.value.reason, str(caught.value).partition("positions ")[2]) == ("MISSING_ROWS", gaps)
    with pytest.raises(NotFoundError, match="none of its turns was captured"):
        store.read_sample(talk(client, None)[1], "resid_post", 2, wait=3600)


def test_a_deleted_turns_rows_are_read_through_a_later_turn(client, store):
    _, sample = talk(client, ALL, ALL)
    whole = store.read_sample(sample, "resid_post", 2, wait=60)
    store.delete([sample.turns[0].request_id])
    assert_same(store.read_sample(sample, "resid_post", 2), whole, tolerance=0)
    store.delete([sample.turns[1].request_id])
    with pytest.raises(NotFoundError, match="was deleted"):
        store.read_sample(sample, "resid_post", 2)


def test_bad_arguments_are_named(client, store):
    _, sample = talk(client, ALL)
    for field, value in [
        ("end", len(sample.token_ids)),
        ("start", -1),
        ("start", 1.5),
        ("wait", -1),
        ("hook", None),
        ("sample", "an id"),
        ("sample", replace(sample, token_ids=sample.token_ids[1:])),
    ]:
        with pytest.raises(InvalidRequestError) as caught:
            store.read_sample(**{"sample": sample, "hook": "resid_post", "layer": 2, "wait": 60, field: value})
        assert caught.value.field == field
