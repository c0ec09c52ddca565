"""Our readers of RowBinary and of the printed syntax tree, against the engine that writes them."""

from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rolltap.client import InvalidRequestError
from rolltap.telemetry.config import QueryLimits
from rolltap.telemetry.tables import rowbinary
from tests.support.fuzzing import damaged, texts
from tests.telemetry.sql.conftest import running

few = settings(max_examples=settings().max_examples // 2)
NAMES = texts(*"\n`'\\,() ", " (alias a)", " (children 1)", "Identifier a", "Literal 1", max_size=5).map("a{}".format)
QUERIES = [
    "WITH t AS (SELECT request_id, turn FROM requests) SELECT count(), max(turn) FROM t WHERE request_id IN ('a')",
    "SELECT arrayMap(x -> -x, [1]) AS `a b`, CAST((1, 'x'), 'Tuple(n Int8, s String)') UNION ALL SELECT [], (2, '')",
]


@pytest.fixture(scope="module")
def store(tmp_path_factory, chosen_front):
    with running(chosen_front, tmp_path_factory.mktemp("sql"), QueryLimits()) as client:
        yield client


def quoted(name):
    return "`" + "".join(f"\\x{byte:02x}" for byte in name.encode()) + "`"


def integers(kind, low, high):
    return st.just((kind, st.integers(low, high).map(lambda number: (f"to{kind}('{number}')", number))))


def cast(sql, kind):
    literal = kind.replace("\\", "\\\\")
    return f"CAST({sql}, '{literal}')"


def with_bits(kind, number):
    """SQL for the value of that type that is stored as `number`."""
    if kind == "Date32":  # the engine refuses to reinterpret anything as this type
        return f"toDate32('1970-01-01') + toInt32({number})"
    return f"reinterpret(toInt64({number}), '{kind}')"


def array_of(inner):
    """Each is cast, as the engine cannot deepen an empty array that is inside another."""
    kind, items = f"Array({inner[0]})", st.lists(inner[1], max_size=3)
    return kind, items.map(lambda got: (cast(f"[{', '.join(sql for sql, _ in got)}]", kind), [v for _, v in got]))


def tuple_of(name, first, second):
    pairs = st.tuples(first[1], second[1]).map(lambda two: (f"({two[0][0]}, {two[1][0]})", [two[0][1], two[1][1]]))
    return f"Tuple({quoted(name)} {first[0]}, b {second[0]})", pairs


# A type, and a strategy for its values, each as SQL and as what a client should get.
TEXT = st.text().map(lambda text: (f"unhex('{text.encode().hex()}')", text))
TYPES = st.recursive(
    integers("Int8", -128, 127)
    | integers("UInt32", 0, 2**32 - 1)
    | integers("Int64", -(2**63), 2**63 - 1)
    | integers("UInt64", 0, 2**64 - 1)
    | st.just(("String", TEXT))
    | st.just(("LowCardinality(Nullable(String))", TEXT | st.just(("NULL", None)))),
    lambda inner: inner.map(array_of) | st.builds(tuple_of, NAMES, inner, inner),
    max_leaves=4,
)


@given(st.binary(), st.integers(0, 20_000), st.lists(st.integers(-(2**31), 2**31 - 1)))
def test_a_row_splits_into_what_was_joined(text, padding, numbers):
    text, vector = text + bytes(padding), np.int32(numbers)
    row = rowbinary.string(text) + rowbinary.vector(vector) + rowbinary.numbers("i", numbers)
    assert rowbinary.split(row, [1, 4, 4]) == [text, vector.tobytes(), vector.tobytes()]


@given(st.binary(min_size=1, max_size=300), st.data())
def test_a_row_that_breaks_off_is_refused(text, data):
    row = rowbinary.string(text) * 2
    with pytest.raises(OSError, match="breaks off"):
        rowbinary.split(row[: data.draw(st.integers(0, len(row) - 1))], [1, 1])


@few
@given(typed=TYPES, data=st.data())
def test_a_value_of_any_nested_type_comes_back(store, typed, data):
    kind, (sql, value) = typed[0], data.draw(typed[1])
    assert [list(row) for row in store.sql(f"SELECT {cast(sql, kind)}, 7")] == [[value, 7]]


@few
@given(seconds=st.integers(0, 2**32 - 1), nanoseconds=st.integers(0, 10**9 - 1))
def test_a_date_a_time_and_a_decimal_come_back_with_their_values(store, seconds, nanoseconds):
    time = datetime.fromtimestamp(seconds, UTC)
    cases = {
        "Date": (seconds // 86_400, str(time.date())),
        "Date32": (seconds // 86_400, str(time.date())),
        "DateTime": (seconds, time),
        "DateTime64(0)": (seconds, time),
        "DateTime64(9)": (seconds * 10**9 + nanoseconds, time + timedelta(microseconds=nanoseconds // 1000)),
        "Decimal(18, 18)": (nanoseconds, f"0.{nanoseconds:018}"),
    }
    columns = ", ".join(with_bits(kind, bits) for kind, (bits, _) in cases.items())
    assert [list(row) for row in store.sql(f"SELECT {columns}")] == [[value for _, value in cases.values()]]


@few
@given(
    kind=st.sampled_from(["Date", "Date32", "DateTime", "DateTime64(0)", "DateTime64(9)", "Decimal(18, 18)"]),
    number=st.integers(-(2**63), 2**63 - 1),
)
@example(kind="Date32", number=2**31 - 1)
@example(kind="DateTime64(0)", number=2**62)
def test_any_bits_of_a_date_are_returned_or_refused(store, kind, number):
    with suppress(InvalidRequestError):
        assert len(store.sql(f"SELECT {with_bits(kind, number)}").rows) == 1


@few
@given(
    name=NAMES,
    query=st.sampled_from(
        ["SELECT 1 AS {0} FROM system.one AS {0}", "SELECT hostName() AS {0}", "SELECT 1 AS {0}, 0 IN system.one"]
    ),
)
def test_no_name_hides_a_node_from_the_guard(store, name, query):
    with pytest.raises(InvalidRequestError, match="not allowed"):
        store.sql(query.format(quoted(name)))


@few
@given(name=NAMES.map(lambda name: name.replace("\n", " ")))
def test_an_odd_name_alone_is_allowed(store, name):
    """A line break is left out, because the guard refuses a name that breaks a line of the printed tree."""
    result = store.sql(f"SELECT 1 AS {quoted(name)}")
    assert (list(result.columns), [list(row) for row in result]) == ([name], [[1]])


def test_the_queries_start_out_good(store):
    counted, united = ([list(row) for row in store.sql(query)] for query in QUERIES)
    assert [count for count, _ in counted] == [0]
    assert sorted(united) == [[[], [2, ""]], [[-1], [1, "x"]]]


@few
@given(query=damaged(st.sampled_from(QUERIES)))
def test_any_text_is_answered_or_refused(store, query):
    with suppress(InvalidRequestError):
        result = store.sql(query)
        assert all(len(row) == len(result.columns) for row in result)
