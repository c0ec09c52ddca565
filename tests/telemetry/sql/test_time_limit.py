import pytest

from rolltap.client import InvalidRequestError
from rolltap.telemetry.config import QueryLimits

LIMITS = QueryLimits(seconds=0.5)


def test_a_long_query_is_stopped(store):
    many = "(SELECT arrayJoin(range(100000)) AS x)"
    with pytest.raises(InvalidRequestError, match=r"--max-query-seconds \(0.5\)") as refusal:
        store.sql(f"SELECT sum(sipHash64(a.x, b.x)) FROM {many} AS a, {many} AS b")
    assert refusal.value.reason == "QUERY_LIMIT"
