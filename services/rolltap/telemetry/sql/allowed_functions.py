"""The functions that a query may call: those whose result comes from their arguments, the clock or chance."""

import re

from clickhouse_connect.driver.client import Client

# The allowed categories of system.functions, in lower case and without a final s, since releases differ in both. New
# categories and user-defined functions are refused. So are AI, Dictionary, Embedded Dictionary, Introspection, Machine
# Learning, Natural Language Processing and Time Series, which read files, models, tables or the network.
_CATEGORIES = {
    *("arithmetic", "array", "bit", "bitmap", "comparison", "conditional", "dates and time", "distance", "encoding"),
    *("hash", "json", "logical", "map", "mathematical", "null", "nullable", "random number", "rounding", "string"),
    *("string replacement", "string search", "string splitting", "tuple", "type conversion", "ulid", "url", "uuid"),
}
# The harmless functions of the categories Other and Internal, and syntax that parses as a function.
_NAMES = {
    *("bar", "byteSize", "countDigits", "finalizeAggregation", "formatReadableDecimalSize", "formatReadableQuantity"),
    *("formatReadableSize", "formatReadableTimeDelta", "identity", "ignore", "materialize", "throwIf", "toTypeName"),
    *("transform", "_CAST", "caseWithExpression", "lambda", "exists", "grouping", "untuple", "icebergHash"),
    # Older servers give these no category.
    *("in", "notIn", "globalIn", "globalNotIn", "array", "tuple", "tupleElement", "arrayJoin", "CAST"),
}
# ClickHouse 25.8 gives these functions no category. Later releases put them in allowed categories.
_UNCATEGORIZED = re.compile(
    r"and|or|not|xor|(notI?L|i?l)ike|match|extract(All|URLParameter.*)?|position.*|count(Matches|Substrings).*"
    r"|to(U?Int|Float|Decimal|Date|Time|UnixTimestamp|UUID|String|FixedString|Bool|ISOWeek|JSON|LowCardinality).*"
    r"|accurateCast.*|reinterpret.*|parseDateTime.*|fromUnixTimestamp.*|dateDiff|JSON.*|UUID.*|generateUUIDv4"
    r"|multi(Search|Match|FuzzyMatch).*|ngram(Search|Distance).*|hasSubsequence.*|(en|de)codeURL.*"
    r"|map(Add|Subtract|Update|FromArrays|PopulateSeries)?|tuple.*|flattenTuple|dotProduct|sigmoid|DATE"
    r"|URL(Path)?Hierarchy|basename|cut(Fragment|QueryString.*|URLParameter|WWW)|fragment|netloc|path(Full)?|protocol"
    r"|queryString.*|moduloLegacy|proportionsZTest|replicate|(global)?([Nn]ot)?([Nn]ull)?[Ii]n(IgnoreSet)?"
)
# These are in allowed categories, but they read the server's settings, or its word lists and models.
_DENIED = re.compile(
    r"serverTimezone|chdb|formatRow.*|detect.*|lemmatize|synonyms|naiveBayes.*|.*SubdomainCustom.*", re.IGNORECASE
)
_COMBINATOR = re.compile(
    r"(.+?)(If|Array|Map|ForEach|Distinct|OrDefault|OrNull|Resample|ArgMin|ArgMax|SimpleState|State|Merge)"
)
_QUERY = """
SELECT name, alias_to, is_aggregate AND origin = 'System', case_insensitive, if(origin = 'System', categories, 'User')
FROM system.functions
"""


class Functions:
    def __init__(self, client: Client) -> None:
        rows = client.query(_QUERY).result_rows
        allowed = _NAMES | {
            name
            for name, alias_to, aggregate, _, category in rows
            if not alias_to and not _DENIED.fullmatch(name)
            if aggregate or category.lower().removesuffix("s") in _CATEGORIES or _is_known(name, category)
        }
        # `version` is allowed as a bare name: it is one of our columns, and that function takes no argument.
        refused = [row for row in rows if (row[1] or row[0]) not in allowed and row[0] != "version"]
        self._refused = {name for name, *_ in refused}
        self._refused_in_any_case = {name.lower() for name, _, _, any_case, _ in refused if any_case}
        rows = [row for row in rows if (row[1] or row[0]) in allowed]
        self._names = allowed | {name for name, *_ in rows}
        self._in_any_case = {name.lower() for name, _, _, any_case, _ in rows if any_case}
        self._aggregates = {name.lower() for name, _, aggregate, _, _ in rows if aggregate}

    def allows(self, name: str) -> bool:
        return name in self._names or name.lower() in self._in_any_case or self._is_combined(name)

    def refuses(self, name: str) -> bool:
        """Whether there is a function of this name that is not allowed."""
        return name in self._refused or name.lower() in self._refused_in_any_case

    def _is_combined(self, name: str) -> bool:
        """Whether `name` is an allowed aggregate with combinator suffixes, such as sumIf."""
        while found := _COMBINATOR.fullmatch(name):
            name = found[1]
            if name.lower() in self._aggregates:
                return True
        return False


def _is_known(name: str, category: str) -> bool:
    return not category and bool(_UNCATEGORIZED.fullmatch(name))
