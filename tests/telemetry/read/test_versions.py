"""The weight version of each row: the one that it was stored with, or else the one that its record implies."""

import pytest

from rolltap.client import InvalidRequestError
from rolltap.v1.telemetry_pb2 import SharedRows, WeightSpan
from tests.telemetry.messages import HOOK, batch, record, values


def rows(name, start, end, version="", recomputed=False, **fields):
    message = batch(name, values(end - start, 2), start, **fields)
    message.segments[0].weight_version, message.segments[0].recomputed = version, recomputed
    return message


def sampled(name, *spans, **fields):
    """4 prompt tokens and 6 output tokens, and so rows at positions [0, 9)."""
    versions = [WeightSpan(version=version, start=start, end=end) for version, start, end in spans]
    return record(name, 9, prompt_length=4, weight_versions=versions, **fields)


@pytest.fixture
def versions(store):
    def read(name, hook=HOOK, layer=0):
        """A read's spans, once the SQL views are shown to agree with them."""
        spans = store.weight_versions(name, hook, layer)
        expected = [(at, version or None) for version, start, end in spans for at in range(start, end)]
        for view in ("request_vectors", "request_norms"):
            chosen = "request_id = {name:String} AND hook = {hook:String}"
            query = f"SELECT position, weight_version FROM {view} WHERE {chosen} ORDER BY position"
            assert store.sql(query, {"name": name, "hook": hook}).rows == expected
        return spans

    return read


def test_after_a_failover_each_row_has_the_version_of_the_attempt_that_is_read(write, versions, store, name):
    lost = [rows(name, 0, 3, "a"), rows(name, 7, 9, "a")]
    again = [rows(name, 0, 6, "b", recomputed=True, attempt=1), rows(name, 6, 9, "b", attempt=1)]
    write(*lost, *again, records=[sampled(name, ("a", 0, 3), ("b", 3, 6), attempt_ends=[6])])
    assert versions(name) == [("a", 0, 3), ("b", 3, 9)]
    assert store.weight_versions(name, HOOK, 0, start=2, end=4) == [("a", 2, 3), ("b", 3, 4)]
    assert store.weight_versions(name, HOOK, 0, start=2, end=2) == []


def test_a_stored_version_outlives_the_record_of_a_shared_prefix(write, versions, store, name):
    owner = f"{name}-owner"
    own = sampled(name, ("b", 0, 6), shared=[SharedRows(request_id=owner, end=4)])
    write(rows(owner, 0, 9, "a"), rows(name, 4, 9, "b"), records=[own, sampled(owner, ("a", 0, 6))])
    store.delete([owner])
    assert versions(name) == [("a", 0, 4), ("b", 4, 9)]


def test_an_unmarked_row_has_the_version_of_the_token_that_its_pass_sampled(write, versions, name):
    own = sampled(name, ("a", 0, 2), ("b", 2, 5), ("a", 5, 6))
    own.series.add(hook="top_logprobs", start=4, end=10)
    write(rows(name, 0, 9), rows(name, 4, 10, hook="top_logprobs", layer=None), records=[own])
    assert versions(name) == [("a", 0, 5), ("b", 5, 8), ("a", 8, 9)]
    assert versions(name, "top_logprobs", None) == [("a", 4, 6), ("b", 6, 9), ("a", 9, 10)]


def test_an_unmarked_prefix_goes_by_the_record_of_the_request_that_stores_it(write, versions, store, name):
    owner = f"{name}-owner"
    own = sampled(name, ("b", 0, 6), shared=[SharedRows(request_id=owner, end=3)])
    earlier = record(owner, 3, weight_versions=[WeightSpan(version="a", end=1)])
    write(rows(owner, 0, 3), rows(name, 3, 9), records=[own, earlier])
    assert versions(name) == [("a", 0, 3), ("b", 3, 9)]
    store.delete([owner])
    assert versions(name) == [("", 0, 3), ("b", 3, 9)]


@pytest.mark.parametrize(
    ("spans", "first_end", "expected"),
    [
        ([("a", 0, 6)], 6, [("a", 0, 9)]),
        ([("a", 0, 3), ("b", 3, 6)], 6, [("a", 0, 2), ("", 2, 6), ("b", 6, 9)]),
        ([("b", 0, 6)], 4, [("", 0, 2), ("b", 2, 9)]),
        ([], 6, [("", 0, 9)]),
    ],
    ids=["one version", "recomputed by either", "lost before its first token", "no versions"],
)
def test_an_unmarked_row_is_unknown_where_the_record_leaves_doubt(write, versions, name, spans, first_end, expected):
    again = [rows(name, 0, first_end, recomputed=True, attempt=1), rows(name, first_end, 9, attempt=1)]
    write(rows(name, 0, 2), *again, records=[sampled(name, *spans, attempt_ends=[first_end])])
    assert versions(name) == expected


def test_bad_fields_are_named(write, store, name):
    with pytest.raises(InvalidRequestError, match=r"segments\[0\].weight_version"):
        write(rows(name, 0, 1, "v" * 4097))
    for settings in ("[1]", '{"a": 1}', "{"):
        with pytest.raises(InvalidRequestError, match="model_settings"):
            write(records=[record(name, 1, model_settings=settings)])
    write(*(rows(name, at, at + 1, f"{at:4096}") for at in range(300)), records=[record(name, 300)])
    with pytest.raises(InvalidRequestError, match="read a smaller one"):
        store.read(name, HOOK, 0)
    assert len(store.weight_versions(name, HOOK, 0, end=200)) == 200


@pytest.mark.parametrize("marked", [True, False], ids=["marked rows", "unmarked rows"])
def test_updates_of_one_name_are_told_apart(write, store, name, marked):
    updates = [("", 0), ("0123456789abcdef", 7)]
    own, pieces = sampled(name, ("0", 0, 2), ("0", 2, 6)), [rows(name, 0, 5), rows(name, 5, 9)]
    for span, piece, update in zip(own.weight_versions, pieces, updates, strict=True):
        span.update_id, span.update_order = update
        if marked:
            segment = piece.segments[0]
            segment.weight_version, segment.update_id, segment.update_order = "0", *update
    write(*pieces, records=[own])
    for spans in (store.weight_versions(name, HOOK, 0), store.request(name).weight_versions):
        assert [(span.update_id, span.update_order) for span in spans] == updates
    by_row = [updates[0]] * 5 + [updates[1]] * 4
    expected = {"tokens": [(None, None)] * 4 + by_row[3:], "request_vectors": by_row, "request_norms": by_row}
    for view, values_by_position in expected.items():
        query = f"SELECT update_id, update_order FROM {view} WHERE request_id = {{name:String}} ORDER BY position"
        assert store.sql(query, {"name": name}).rows == values_by_position

    own.weight_versions[1].update_order = 0
    with pytest.raises(InvalidRequestError, match=r"weight_versions\[1\].update_id"):
        write(records=[own])
