"""The allow-list of functions, on a server that leaves many without a category, as ClickHouse 25.8 does."""

from types import SimpleNamespace

from rolltap.telemetry.sql.allowed_functions import Functions


def test_operators_and_conversions_need_no_category():
    harmless, others = ["and", "like", "position", "toString", "reinterpret"], ["file", "hostName", "toModelName"]
    rows = [(name, "", 0, 0, "") for name in harmless + others] + [("toStringOfMine", "", 0, 0, "User")]
    functions = Functions(SimpleNamespace(query=lambda _: SimpleNamespace(result_rows=rows)))
    assert [name for name, *_ in rows if functions.allows(name)] == harmless
