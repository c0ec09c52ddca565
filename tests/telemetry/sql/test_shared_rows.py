"""The views that resolve shared rows, against reads."""

import re

import numpy as np
import pytest

from tests.telemetry.clickhouse.harness import PATH
from tests.telemetry.messages import HOOK, TIME, assert_same_bits, batch, record, values
from tests.telemetry.sql.test_views import DOCUMENTED

OTHER = values(16, 8, seed=3)
EXPECTED = {
    **{f"s{turn}": PATH[: 2 * turn + 2] for turn in range(4)},
    "branch": np.concatenate([PATH[:4], OTHER[4:7]]),
    "after branch": np.concatenate([PATH[:4], OTHER[4:6], PATH[6:9]]),
    "listed": np.concatenate([PATH[:6], OTHER[6:7]]),
    "overlapping": np.concatenate([PATH[:2], OTHER[2:4], OTHER[4:6], PATH[6:7]]),
}


@pytest.fixture(scope="module", autouse=True)
def stored(store):
    def link(name, start, previous):
        return {"session_id": "s", "request_id": name, "start": start, "previous_request_id": previous}

    def pointing(name, *pointers, session_id="s"):
        shared = [{"request_id": owner, "start": start, "end": end} for owner, start, end in pointers]
        return record(name, len(EXPECTED[name]), shared=shared, session_id=session_id)

    store.write_turns("s", [TIME] * 4)
    store.write(
        batch("branch", OTHER[4:7], 4),
        batch("after branch", PATH[6:9], 6),
        batch("listed", OTHER[6:7], 6),
        batch("whole", OTHER),
        batch("overlapping", PATH[6:7], 6),
        records=[
            pointing("branch", ("s1", 0, 4)),
            pointing("after branch", ("branch", 0, 6)),
            pointing("listed", ("s0", 0, 2), ("s1", 2, 4), ("s2", 4, 6)),
            pointing("overlapping", ("s0", 0, 2), ("whole", 1, 6), session_id=""),
        ],
        links=[{**each, "request_time": TIME} for each in (link("branch", 4, "s1"), link("after branch", 6, "branch"))],
    )


@pytest.mark.parametrize("name", EXPECTED)
def test_a_request_has_the_rows_of_its_read(store, name):
    assert_same_bits(store.read(name, HOOK, 0), EXPECTED[name])
    query = "SELECT position, vector FROM request_vectors WHERE request_id = {id:String} ORDER BY position"
    assert store.sql(query, {"id": name}).rows == list(enumerate(EXPECTED[name].tolist()))


@pytest.mark.one_server
def test_the_manuals_query_for_one_request_reaches_the_key_of_activations(store):
    query = f"EXPLAIN indexes = 1 {DOCUMENTED['Norms per token and layer']}"
    plan = store.direct.raw_query(query, {"request_id": "s3", "hook": HOOK}).decode()
    conditions = re.findall(r"\(rolltap.activations\)\n(?:.*\n)*?.*PrimaryKey\n(?:.*\n)*?.*Condition: (.*)", plan)
    assert conditions
    assert all("request_id in 4-element set" in condition for condition in conditions), plan
