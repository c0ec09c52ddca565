"""The views and the queries of docs/reference/sql.md, against NumPy."""

import re
from collections import Counter
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from rolltap._wire.tensors import to_tensor
from rolltap.telemetry.tables.ddl import Layout
from rolltap.telemetry.tables.views import VIEWS
from rolltap.v1.telemetry_pb2 import ATTENTION_SCORES, Series, SharedRows, WeightSpan
from tests.telemetry.documented import DOCUMENTED, PAGE
from tests.telemetry.messages import HOOK, batch, record, values

DTYPES = ("float32", ml_dtypes.bfloat16, "float16", "float64")
TRUE = {np.dtype(dtype).name: values(6, 2, 4, seed=seed).astype(dtype) for seed, dtype in enumerate(DTYPES)}
TRUE |= {name: values(6, 2, 4, seed=seed) for seed, name in enumerate(("axis1", "axis2", "moved", "early"), 10)}
JUNK = np.full((8, 2, 4), np.nan, np.float32)
EXPERTS = np.random.default_rng(0).integers(0, 4, (6, 3, 2), np.int32)
EXPERTS[:, 0] = -1
HALVES = np.arange(2**16, dtype=np.uint16).reshape(4, -1)
LOGPROBS = -np.abs(values(5))


@pytest.fixture(scope="module", autouse=True)
def stored(store):
    plain = [batch(name, TRUE[name]) for name in ("float32", "bfloat16", "float16", "float64", "early")]
    moved = TRUE["moved"]
    store.direct.command(f"SYSTEM STOP MERGES {store.on_cluster}")
    store.write(*plain)
    store.write(
        *plain,
        batch("float32", TRUE["float32"][2:5], 2),  # sent again, cut otherwise
        batch("float32", JUNK, 6),  # beyond its series
        batch("early", JUNK[:6], attempt=1),  # which has no record
        *(
            batch(f"axis{axis}", part, shard_axis=axis, shard_rank=rank, shard_count=2)
            for axis in (1, 2)
            for rank, part in enumerate(np.split(TRUE[f"axis{axis}"], [1], axis))
        ),
        batch("moved", np.concatenate([moved[:2], JUNK[:3]])),
        batch("moved", JUNK[:4, :1], 2, attempt=1, shard_axis=1, shard_count=2),  # its other shard was lost
        batch("moved", np.concatenate([JUNK[:2], moved[2:]]), attempt=2),
        batch("sharer", -moved[4:], 4),
        batch("norm", np.float32([3, 4]), hook=f"{HOOK}:norm"),
        batch("experts", EXPERTS, hook="routed_experts", layer=None),
        batch("halves", HALVES.view(np.float16), hook="f16"),
        batch("halves", HALVES.view(ml_dtypes.bfloat16), hook="bf16"),
        scores("scores"),
        records=[
            *(record(name, 6) for name in TRUE.keys() - {"moved", "early"}),
            record("norm", 2, hook=f"{HOOK}:norm"),
            record("moved", 6, attempt_ends=[2, 6]),
            record("sharer", 6, shared=[SharedRows(request_id="moved", end=4)]),
            record(
                "experts",
                6,
                series=[Series(hook="routed_experts", end=6)],
                prompt_length=2,
                logprobs=to_tensor(LOGPROBS),
                weight_versions=[WeightSpan(version="a", end=2), WeightSpan(version="b", start=2, end=5)],
            ),
        ],
    )
    yield
    store.direct.command(f"SYSTEM START MERGES {store.on_cluster}")


def scores(name):
    made = batch(name, np.full((2, 1, 2), -np.inf, np.float32), hook="attn_scores")
    made.tensors[0].attention = ATTENTION_SCORES
    return made


def flat(array):
    return array.astype(np.float64).reshape(len(array), -1)


def norms(array):
    return np.linalg.norm(flat(array), axis=1)


def test_each_documented_query_has_a_test():
    source = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("test_*.py"))
    assert PAGE.count("```sql") == len(DOCUMENTED)
    assert [title for title in DOCUMENTED if f'DOCUMENTED["{title}"]' not in source] == []


def test_vectors_have_each_position_once(store):
    query = "SELECT request_id, position, shape, vector FROM vectors WHERE hook = {hook:String} ORDER BY 1, 2"
    expected = [(name, at, [2, 4], row.tolist()) for name in sorted(TRUE) for at, row in enumerate(flat(TRUE[name]))]
    expected += [("sharer", at, [2, 4], (-flat(TRUE["moved"])[at]).tolist()) for at in (4, 5)]
    assert store.sql(query, {"hook": HOOK}).rows == expected


@pytest.mark.filterwarnings("ignore:invalid value")
def test_every_half_precision_value_is_decoded(store):
    found = store.sql("SELECT vector FROM vectors WHERE request_id = 'halves' ORDER BY hook, position").column("vector")
    expected = np.concatenate([flat(HALVES.view(ml_dtypes.bfloat16)), flat(HALVES.view(np.float16))])
    np.testing.assert_array_equal(found, expected)
    assert (np.signbit(found) == np.signbit(expected))[~np.isnan(expected)].all()


@pytest.mark.parametrize("name", ["bfloat16", "axis2", "norm"])
def test_norms(store, name):
    result = store.sql(DOCUMENTED["Norms per token and layer"], {"request_id": name, "hook": HOOK})
    assert result.column("norm") == pytest.approx([3, 4] if name == "norm" else norms(TRUE[name]), rel=1e-12)


def test_norms_of_a_shared_prefix(store):
    result = store.sql(DOCUMENTED["Norms per token and layer"], {"request_id": "sharer", "hook": HOOK})
    assert result.column("norm") == pytest.approx(norms(TRUE["moved"]), rel=1e-12)


def test_mean_norms_are_those_of_reads(store):
    names = sorted({*TRUE, "sharer"} - {"early"})
    assert store.sql(DOCUMENTED["Mean norm per request"], {"hook": HOOK}).rows == [
        (name, 0, 6, pytest.approx(norms(store.read(name, HOOK, 0)).mean())) for name in names
    ]


@pytest.mark.filterwarnings("ignore:invalid value")
def test_values_that_are_not_finite(store):
    halves = {"bf16": flat(HALVES.view(ml_dtypes.bfloat16)), "f16": flat(HALVES.view(np.float16))}
    assert store.sql(DOCUMENTED["NaN or inf activations"]).rows == [
        ("halves", hook, 0, np.isfinite(array).all(1).argmin(), np.isnan(array).sum(), np.isinf(array).sum())
        for hook, array in halves.items()
    ]


def test_nearest_tokens(store):
    units = {name: flat(array) / norms(array)[:, None] for name, array in TRUE.items()}
    rows = [(name, at, unit) for name in units for at, unit in enumerate(units[name])]
    rows += [("sharer", at, -units["moved"][at]) for at in (4, 5)]
    best = sorted(((unit @ units["float16"][3], name, at) for name, at, unit in rows), reverse=True)[:10]
    probe = {"request_id": "float16", "hook": HOOK, "layer": 0, "position": 3}
    assert store.sql(DOCUMENTED["Nearest tokens by cosine"], probe).rows == [
        (name, at, None if name == "early" else at, pytest.approx(cosine)) for cosine, name, at in best
    ]


def test_expert_load(store):
    counts = Counter((layer, expert) for layer in (1, 2) for expert in EXPERTS[:, layer].ravel())
    expected = [(*key, count, count / 12) for key, count in sorted(counts.items())]
    assert store.sql(DOCUMENTED["Expert load"], {"model": "m"}).rows == expected


def test_mean_logprob(store):
    assert store.sql(DOCUMENTED["Mean logprob per weight version"]).rows == [
        ("m", "a", 2, pytest.approx(LOGPROBS[:2].mean())),
        ("m", "b", 3, pytest.approx(LOGPROBS[2:].mean())),
    ]


@pytest.mark.parametrize("view", VIEWS, ids=lambda view: view.name)
@pytest.mark.one_server
def test_a_request_id_reaches_every_primary_key(store, view):
    plan = store.direct.raw_query(
        f"EXPLAIN indexes = 1 SELECT * FROM {view.name} WHERE request_id = 'experts'"
    ).decode()
    conditions = re.findall(r"PrimaryKey\n(?:.*\n)*?.*Condition: (.*)", plan)
    assert conditions
    assert all("request_id in [" in condition for condition in conditions), plan


def test_a_clusters_views_read_their_own_shard(store):
    for view in VIEWS:
        local, spanning = (
            store.direct.query("SELECT formatQuerySingleLine({text:String})", {"text": text}).first_row[0]
            for text in view.statements(Layout(cluster="main"))
        )
        assert all(name.endswith("_local") for name in re.findall(r"rolltap\.(\w+)", local))
        assert spanning.endswith(f"Distributed('main', 'rolltap', '{view.name}_local', cityHash64(request_id))")


def test_a_deleted_owners_attempt_ends_still_hold(store):
    """Last, as it changes the store."""
    store.direct.command(f"SYSTEM START MERGES {store.on_cluster}")
    store.delete(["moved"])
    test_norms_of_a_shared_prefix(store)
