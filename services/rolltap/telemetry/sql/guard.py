"""Accepts a query only if it is one SELECT on rolltap's tables, judged by ClickHouse's own parse of it.

EXPLAIN AST prints one node on each line, and does not escape quoted names. A name with a line break can therefore add
lines, but cannot hide any. So each rule looks at one line, or at two adjacent lines, and holds whatever the other lines
contain.
"""

import re
from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from clickhouse_connect.driver.client import Client
from clickhouse_connect.driver.exceptions import ClickHouseError

from rolltap._wire.errors import RolltapError, invalid
from rolltap.telemetry.clickhouse import errors
from rolltap.telemetry.clickhouse.statements import literal
from rolltap.telemetry.sql.allowed_functions import Functions
from rolltap.telemetry.tables import schema
from rolltap.telemetry.tables.ddl import Table, View

_SYNTAX_ERROR = 62
_NODES = {
    *("SelectWithUnionQuery", "SelectIntersectExceptQuery", "SelectQuery", "Subquery", "WithElement", "ExpressionList"),
    *("TablesInSelectQuery", "TablesInSelectQueryElement", "TableExpression", "TableIdentifier", "TableJoin"),
    *("ArrayJoin", "OrderByElement", "InterpolateElement", "WindowListElement", "WindowDefinition"),
    *("Function", "Identifier", "Literal", "Asterisk", "QualifiedAsterisk", "ColumnsRegexpMatcher"),
    *("ColumnsListMatcher", "ColumnsTransformerList", "ColumnsExceptTransformer", "ColumnsReplaceTransformer"),
    "ColumnsReplaceTransformer::Replacement",
}
# The names of refused clauses, for errors. APPLY is refused because the printed tree omits its function.
_CLAUSES = {"Set": "SETTINGS", "ColumnsApplyTransformer": "APPLY"}
_LINE = re.compile(r" *(?P<kind>\S*) ?(?P<name>.*?)(?: \(alias .*| \(children \d+\))?", re.DOTALL)
_PLAIN_NAME = re.compile(r"\w+", re.ASCII)
_NEIGHBOURS_QUERY = """
SELECT (SELECT groupArray(name) FROM system.databases WHERE name != currentDatabase()),
       (SELECT groupArray(name) FROM system.tables WHERE database = currentDatabase())
"""


@dataclass(frozen=True)
class _Scope:
    database: str
    other_databases: Sequence[str]
    other_tables: Set[str]  # in our database

    def is_foreign(self, name: str) -> bool:
        if name.removeprefix(f"{self.database}.") in self.other_tables:
            return True
        return any(name.startswith(f"{other}.") for other in self.other_databases)


def spelled(client: Client, query: str) -> str:
    """ClickHouse's own spelling of `query`. That is the text to check and to run."""
    # The query is quoted, because the embedded engine would run whatever follows a semicolon.
    text: str = client.query(f"SELECT formatQuery({literal(query)}) AS text").result_rows[0][0]
    return text


def check(client: Client, functions: Functions, text: str, parameters: Mapping[str, Any]) -> set[str]:
    """Returns the tables and views that the query selects from."""
    try:
        # Only a SELECT can be a subquery, and it takes no INTO OUTFILE or FORMAT there.
        tree = client.raw_query(f"EXPLAIN AST SELECT * FROM (\n{text}\n)", dict(parameters), fmt="TabSeparatedRaw")
    except ClickHouseError as failure:
        if errors.code(failure) == _SYNTAX_ERROR:
            raise invalid("query", "must be one SELECT, without INTO OUTFILE, FORMAT or SETTINGS") from None
        raise
    databases, tables = client.query(_NEIGHBOURS_QUERY).result_rows[0]
    scope = _Scope(str(client.database), databases, set(tables) - set(_our_tables()))
    lines = [_LINE.fullmatch(line) for line in tree.decode(errors="replace").removesuffix("\n").split("\n")]
    nodes = [(line["kind"], line["name"]) for line in lines if line]
    for (parent, _), (kind, name) in pairwise([("", ""), *nodes]):
        if parent == "TableExpression" and kind not in ("TableIdentifier", "Subquery"):
            raise _refusal(f"the table function {name}")
        _check_node(kind, name, scope, functions)
    named = {name.removeprefix(f"{scope.database}.") for kind, name in nodes if kind == "TableIdentifier"}
    return named.intersection(_our_tables())


def _check_node(kind: str, name: str, scope: _Scope, functions: Functions) -> None:
    if kind not in _NODES:
        raise _refusal(_CLAUSES.get(kind, f"the syntax {kind!r}"))
    if kind == "Function" and not functions.allows(name):
        raise invalid("query", f"the function {name} is unknown or not allowed")
    # A bare name can be a call, as in arrayMap(f, values).
    if kind == "Identifier" and functions.refuses(name):
        raise invalid("query", f"the function {name} is not allowed, nor a column by its name")
    # A plain name is a table of our database, or else the query's own, from WITH.
    elsewhere = kind == "TableIdentifier" and not _PLAIN_NAME.fullmatch(name.removeprefix(f"{scope.database}."))
    # Any identifier may end up after IN, by way of an alias, and is a table there.
    if elsewhere or (kind in ("TableIdentifier", "Identifier") and scope.is_foreign(name)):
        raise invalid("query", f"{name} is not allowed: the tables and views are {', '.join(_our_tables())}")


def _our_tables() -> list[str]:
    steps = (step for steps in schema.MIGRATIONS for step in steps if isinstance(step, Table | View))
    return sorted({schema.VERSIONS.name, *(step.name for step in steps)})


def _refusal(what: str) -> RolltapError:
    return invalid("query", f"{what} is not allowed")
