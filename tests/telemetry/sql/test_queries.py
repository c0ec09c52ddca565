"""Values, limits, the guard and the command."""

import csv
import io
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import numpy as np
import pytest
from typer.testing import CliRunner

from rolltap.cli.main import app
from rolltap.client import InvalidRequestError, UnavailableError
from rolltap.telemetry.config import QueryLimits
from rolltap.telemetry.sql import guard, results
from tests.telemetry.messages import HOOK, assert_same_bits, batch, record, values

LIMITS = QueryLimits(at_once=1, seconds=300, memory_mb=200, result_rows=1000, result_mb=8)
WHEN = datetime(2027, 1, 2, 3, 4, 5, 678901, UTC)
AWKWARD = 'it\'s \\ a\n\t"%(s)s" {s:String}; é\0'


def test_values_are_exact(store):
    identifier = "00112233-4455-6677-8899-aabbccddeeff"
    cases = {
        "18446744073709551615": 2**64 - 1,
        "-9223372036854775808": -(2**63),
        "[18446744073709551615, 1]": [2**64 - 1, 1],
        "toInt128(-5)": "-5",
        "[inf, -inf, reinterpretAsFloat64(toUInt64(1))]": [math.inf, -math.inf, 5e-324],
        "toFloat32(0.1)": float(np.float32(0.1)),
        "toBFloat16(1.5)": 1.5,
        "unhex('ff00')": b"\xff\0",
        "'a' AS payload": b"a",
        "toFixedString('b', 2)": b"b\0",
        "toLowCardinality('é')": "é",
        "NULL": None,
        "true": True,
        "[]": [],
        "[[1, NULL], []]": [[1, None], []],
        "CAST((1, ['x']), 'Tuple(`a, (b` Int8, c Array(String))')": [1, ["x"]],
        "map('k', [-1])": [["k", [-1]]],
        "toDateTime64('2027-01-02 04:04:05.678901', 6, 'Europe/Paris')": WHEN,
        "toDateTime('2027-01-02 03:04:05', 'UTC')": WHEN.replace(microsecond=0),
        "toDate('2027-01-02')": "2027-01-02",
        "toDecimal64('-0.05', 3)": "-0.050",
        "toDecimal256('12345678901234567890123456789012345.5', 2)": "12345678901234567890123456789012345.50",
        "toDate32('1901-02-03')": "1901-02-03",
        "map('k', 1, 'k', 2)": [["k", 1], ["k", 2]],
        "CAST([NULL, 'x'], 'Array(LowCardinality(Nullable(String)))')": [None, "x"],
        "toNullable(toDate('2027-01-03'))": "2027-01-03",
        "CAST(2, 'SimpleAggregateFunction(sum, UInt64)')": 2,
        "tuple()": [],
        f"toUUID('{identifier}')": identifier,
    }
    (row,) = store.sql(f"SELECT nan, {', '.join(cases)}; -- the end")
    assert math.isnan(row[0])
    assert list(row[1:]) == list(cases.values())
    empty = store.sql("SELECT request_id, turn FROM requests LIMIT 0")
    assert (empty.columns, empty.types, empty.rows) == (["request_id", "turn"], ["String", "UInt32"], [])


def test_types_are_spelled_as_clickhouse_spells_them(store):
    types = ["DateTime('UTC')", "Tuple(a Int8, b Array(String))", "LowCardinality(String)"]
    result = store.sql(f"SELECT now('UTC'), CAST((1, []), '{types[1]}'), toLowCardinality('a')")
    assert result.types == types


def test_column_names_do_not_count_toward_the_size_limit(store):
    # Each part of the union is a block, which repeats the name.
    parts = " UNION ALL ".join(["SELECT x FROM one"] * 90)
    query = f"WITH one AS (SELECT 1 AS x) SELECT x AS {'n' * 100_000} FROM ({parts})"
    assert store.sql(query).rows == [(1,)] * 90


def test_parameters_stay_values(store):
    cases = [
        ("String", AWKWARD),
        ("String", b"\xff'"),
        ("Array(String)", [AWKWARD, ""]),
        ("UInt64", 2**64 - 1),
        ("Array(Float64)", [0.1, -math.inf, 0.18905338179353307]),
        (
            "Array(Array(Nullable(Float64)))",
            [[], [None, 5e-324, 1], np.random.default_rng(0).normal(size=500).tolist()],
        ),
        ("Float64", 5e-324),
        ("Nullable(Int8)", None),
        ("Bool", True),
        ("DateTime64(6, 'UTC')", WHEN),
    ]
    query = "SELECT " + ", ".join(f"{{p{index}:{kind}}}" for index, (kind, _) in enumerate(cases))
    given = [value for _, value in cases]
    assert store.sql(query, {f"p{index}": value for index, value in enumerate(given)}).rows == [tuple(given)]
    with pytest.raises(InvalidRequestError, match="no placeholder"):
        store.sql("SELECT '%(s)s {s:'", {"s": "x"})


def test_parameters_may_take_a_mib(store, name):
    ids = [f"{index:05}{AWKWARD}".ljust(200, "x") for index in range(4096)]
    store.write(records=[record(each, 1, model=name) for each in (ids[0], ids[-1], name)])
    query = """
    SELECT request_id, '{ids:Array(String)}' AS `{ids:Array(String)}` FROM requests
    WHERE request_id IN {ids:Array(String)} AND model = {model:String} ORDER BY 1
    """
    found = store.sql(query, {"ids": ids, "model": name}).rows
    assert found == [(each, "{ids:Array(String)}") for each in (ids[0], ids[-1])]
    with pytest.raises(InvalidRequestError, match="the most is 1048576"):
        store.sql(query, {"ids": 2 * ids, "model": name})
    with pytest.raises(InvalidRequestError, match="name a large one once"):
        store.sql("SELECT " + ", ".join(["length({s:String})"] * 40), {"s": "a" * 1_000_000})


def test_a_large_parameter_has_the_value_of_a_small_one(store):
    for kind, value in [
        ("String", AWKWARD * 6000),
        ("String", b"\xff'\\" * 50_000),
        ("Array(Nullable(String))", [AWKWARD, None, b"\xfe"] * 5000),
        ("Array(Int64)", list(range(-20_000, 20_000))),
        ("Array(Float64)", [-math.inf, *np.random.default_rng(0).normal(size=10_000).tolist()]),
        ("Array(DateTime64(6, 'Asia/Tokyo'))", [WHEN] * 6000),
    ]:
        assert store.sql(f"SELECT {{p:{kind}}} AS p", {"p": value}).rows == [(value,)]


def test_a_query_may_have_128_kib_of_text_and_over_1000_parameters(store):
    given = {f"p{index}": index for index in range(1100)}
    query = f"SELECT arraySum([{', '.join(f'{{{name}:Int32}}' for name in given)}]) AS total, length('%s') AS size"
    quotes = (128 * 1024 - len(query)) // 2
    assert store.sql(query % ("''" * quotes), given).rows == [(sum(given.values()), quotes)]


def test_a_result_spans_replies(store):
    result = store.sql("SELECT repeat(toString(arrayJoin(range(7))), 1000000) AS text", binary=True)
    assert result.column("text") == [str(digit).encode() * 1_000_000 for digit in range(7)]


def test_everyday_syntax_is_allowed(store):
    query = """
    WITH a AS (SELECT arrayJoin([1, 2, 3]) AS x), 2 AS two
    SELECT * EXCEPT y REPLACE (z + 1 AS z), SUM(x) OVER w, CASE x WHEN 1 THEN 'a' ELSE 'b' END
    FROM (SELECT x, 10 * x AS z, quantileIf(0.5)(x, x > 0)::Int8 AS y FROM a WHERE x IN (1, two) GROUP BY x) AS b
    WHERE x NOT IN (SELECT version + 5 FROM rolltap.schema_versions)
      AND 'a' LIKE 'a%' AND now() > now() - INTERVAL 1 DAY
    WINDOW w AS (ORDER BY x) ORDER BY 1
    """
    assert store.sql(query).rows == [(1, 11, 1, "a"), (2, 21, 3, "b")]


def test_only_our_tables_are_reached(store, tmp_path):
    secret, out = tmp_path / "secret.csv", tmp_path / "out.csv"
    secret.write_text("1")
    store.direct.command(f"CREATE DATABASE other {store.on_cluster}")
    for table in ("other.t", "rolltap.theirs"):
        store.direct.command(f"CREATE TABLE {table} {store.on_cluster} (x UInt8) ENGINE = Memory")
    store.direct.command(f"CREATE FUNCTION peek {store.on_cluster} AS () -> (SELECT x FROM other.t)")
    refused = {
        f"SELECT * FROM file('{secret}')": "table function file",
        f"SELECT 1 IN file('{secret}')": "function file",
        f"SELECT * FROM '{secret}'": "not allowed",
        f"SELECT file('{secret}') AS `a\n Literal 1`": "function file",
        f"SELECT arrayMap(file, ['{secret}'])": "function file",
        f"SELECT * APPLY file FROM (SELECT '{secret}')": "APPLY",
        f"SELECT 1 INTO OUTFILE '{out}'": "one SELECT",
        f"SELECT 1; SELECT 1 INTO OUTFILE '{out}'": "Multi-statements",
        "SELECT 1 FORMAT CSV": "one SELECT",
        "SELECT 1 SETTINGS max_threads = 3": "SETTINGS",
        "DROP TABLE requests": "one SELECT",
        "INSERT INTO deletions (request_id) SELECT 'a'": "one SELECT",
        "EXPLAIN SELECT 1": "table function",
        "SELECT * FROM system.settings": "system.settings is not allowed",
        "SELECT * FROM theirs": "theirs is not allowed",
        "SELECT 1 IN theirs": "theirs is not allowed",
        "SELECT 1 IN other.t": "other.t is not allowed",
        "WITH other.t AS u SELECT 1 IN u": "other.t is not allowed",
        "SELECT * FROM {name:Identifier}.t": "other.t is not allowed",
        "SELECT 1 IN {name:Identifier}.t": "other.t is not allowed",
        "SELECT peek()": "function peek",
        "SELECT getSetting('readonly')": "function getSetting",
        "SELECT joinGet('other.t', 'x', 1)": "function joinGet",
        "SELECT dictGet('d', 'x', 1)": "function dictGet",
        "SELECT CURRENT_USER": "function",
        "SELECT nothing_such FROM requests": "Unknown expression identifier",
        "SELECT sumState(1)": "toString",
        " ": "is empty",
    }
    for query, message in refused.items():
        with pytest.raises(InvalidRequestError, match=message):
            store.sql(query, {"name": "other"} if "{name" in query else None)
    assert not out.exists()


def test_without_the_guard_a_query_is_still_read_only(store, tmp_path, monkeypatch):
    (tmp_path / "secret.csv").write_text("1")
    monkeypatch.setattr(guard, "check", lambda client, functions, text, parameters: None)
    monkeypatch.setattr(results, "describe", lambda client, query, parameters: [])
    with pytest.raises(InvalidRequestError, match="READONLY"):
        store.sql(f"SELECT * FROM file('{tmp_path}/secret.csv')")
    # The embedded engine refuses to stream anything but a SELECT before it checks the read-only setting.
    with pytest.raises(InvalidRequestError, match=r"READONLY|Streaming query is not supported"):
        store.sql("DROP TABLE drops")
    assert store.direct.command("EXISTS TABLE drops") == 1


@pytest.mark.parametrize(
    ("query", "message"),
    [
        ("SELECT arrayJoin(range(1001))", r"--max-query-result-rows \(1000\)"),
        ("SELECT repeat(toString(arrayJoin(range(9))), 1000000)", r"--max-query-result-mb \(8\)"),
        ("SELECT repeat('a', 1000000) FROM (SELECT arrayJoin(range(9)))", r"--max-query-result-mb \(8\)"),
        (
            "SELECT arrayMap(x -> toLowCardinality(repeat('a', 10000)), range(100)) FROM (SELECT arrayJoin(range(9)))",
            r"--max-query-result-mb \(8\)",
        ),
        ("SELECT range(300000) FROM (SELECT arrayJoin(range(9)))", r"--max-query-result-mb \(8\)"),
        ("SELECT length(range(materialize(100000000)))", r"--max-query-memory-mb \(200\)"),
        ("SELECT repeat('abcd', 1000000)", "a row of its result is over"),
    ],
)
def test_a_limit_is_named(store, query, message):
    with pytest.raises(InvalidRequestError, match=message):
        store.sql(query)


def test_an_error_after_some_rows_is_the_querys_own(store):
    with pytest.raises(InvalidRequestError, match="Division by zero"):
        store.sql("SELECT 1 UNION ALL SELECT intDiv(1, arrayJoin([1, 0]))")


def test_the_checks_own_output_is_no_part_of_the_result(store):
    assert store.sql(f"SELECT length([{', '.join(['-pi()'] * 400)}])").rows == [(400,)]


def test_a_query_under_way_holds_up_only_other_queries(store, monkeypatch):
    began, may_end = threading.Event(), threading.Event()

    def held(client, functions, text, parameters):
        began.set()
        may_end.wait(60)

    monkeypatch.setattr(guard, "check", held)
    with ThreadPoolExecutor() as threads:
        first = threads.submit(store.sql, "SELECT arrayJoin(range(1000))")
        assert began.wait(60)
        with pytest.raises(UnavailableError, match=r"--max-queries \(1\)"):
            store.sql("SELECT 1")
        store.write(batch("r", values(2, 3)), records=[record("r", 2)])
        assert_same_bits(store.read("r", HOOK, 0), values(2, 3))
        may_end.set()
        assert len(first.result()) == 1000


def test_the_command(store, tmp_path):
    def run(*arguments, **options):
        done = CliRunner().invoke(app, ["sql", "--telemetry", store.address, *arguments], **options)
        assert done.exit_code == 0, done.exception
        return done.stdout

    query = "SELECT {s:String} AS s, {a:Array(String)} AS a, -inf AS f, NULL AS n"
    given = ("--param", "s=[red]=\x1b,", "--param", "a=['x']")
    (tmp_path / "q.sql").write_text(query, "utf-8-sig")
    assert run(query, *given).splitlines()[1].split() == ["[red]=\\x1b,", '["x"]', "-Infinity", "NULL"]
    assert run(*given, "--format", "csv", input=query) == 's,a,f,n\n"[red]=\x1b,","[""x""]",-Infinity,\n'
    printed = run(*given, "--format", "jsonl", "--file", str(tmp_path / "q.sql"))
    assert json.loads(printed) == {"s": "[red]=\x1b,", "a": ["x"], "f": "-Infinity", "n": None}


def test_csv_has_no_formulas_and_keeps_its_numbers(store):
    texts = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1"]
    query = """SELECT arrayJoin({texts:Array(String)}) AS `=text`, 'a=b' AS plain, -1 AS i, toNullable(-0.5) AS f,
        toDecimal32(-1.5, 1) AS d, toInt128(-2) AS wide"""
    arguments = ["sql", query, "--param", f"texts={texts}", "--format", "csv", "--telemetry", store.address]
    printed = CliRunner().invoke(app, arguments).stdout_bytes.decode()
    header, *rows = csv.reader(io.StringIO(printed, newline=""))
    assert header == ["'=text", "plain", "i", "f", "d", "wide"]
    assert rows == [[f"'{text}", "a=b", "-1", "-0.5", "-1.5", "-2"] for text in texts]
