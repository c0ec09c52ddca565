"""A session whose first turn has the weights "v1" and whose second has "v2", through every way to read it."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest
from safetensors import safe_open
from torch.utils.data import DataLoader
from typer.testing import CliRunner

from rolltap.audit import audit, audit_session
from rolltap.cli.main import app
from rolltap.client import Capture, NotFoundError
from rolltap.data import ActivationDataset
from tests.audit.planting import load, perturb, sampler
from tests.page.stored import gather
from tests.support import reference
from tests.support.models import tiny_model

pytestmark = pytest.mark.slow

HOOK, LAYER = "resid_post", 1


@pytest.fixture(scope="module")
def run(tiny_moe, telemetry, store, tmp_path_factory):
    newer = tmp_path_factory.mktemp("newer")
    tiny_model(newer, "qwen3_moe", seed=1, num_experts=6, num_experts_per_tok=2, moe_intermediate_size=16)
    capture = Capture([HOOK, "attn_pattern", "final_logits", "router_experts"], [LAYER])
    options = {"max_tokens": 10, "seed": 1, "ignore_eos": True, "routed_experts": True, "capture": capture}
    with sampler(tiny_moe, telemetry) as client:
        session, messages = client.create_session(extend_after_length=True), [{"role": "user", "content": "The fox"}]
        first = session.chat(messages, **options)
        client.update_weights(str(newer), version="v2")
        second = session.chat([*messages, first.message, {"role": "user", "content": "The dog"}], **options)
        [sample] = session.samples()
        turns = [store.request(reply.rollout.request_id, wait=30) for reply in (first, second)]
        store.read_sample(sample, HOOK, LAYER, wait=30)
    ids, folders = sample.token_ids, {"v1": tiny_moe, "v2": str(newer)}
    change = len(turns[0].all_token_ids) - 1  # no pass of the first turn consumed its last token
    return SimpleNamespace(
        session_id=session.id,
        sample=sample,
        first=turns[0].request_id,
        second=turns[1].request_id,
        folders=folders,
        change=change,
        spans=[("v1", 0, change), ("v2", change, len(ids) - 1)],
        versions=["v1"] * change + ["v2"] * (len(ids) - 1 - change),
        rows={name: reference.solo(folder, ids[:1], ids[1:]).resid_post[LAYER] for name, folder in folders.items()},
    )


def assert_made_by(run, positions, versions, values):
    """Each row is what a plain pass gives with the weights that it is marked with."""
    expected = [run.rows[version][position] for position, version in zip(positions, versions, strict=True)]
    reference.assert_close(np.array(values), np.array(expected))


def export(telemetry, out, *arguments):
    command = ["export", "--telemetry", telemetry, "-o", str(out), "--hook", HOOK, *arguments]
    result = CliRunner().invoke(app, command)
    assert result.exit_code == 0, (result.exception, result.output)
    [path] = (out / f"hook={HOOK}" / f"layer={LAYER}").iterdir()
    return path, result.stderr


def test_reads_know_the_version_of_each_row(store, run):
    rows, spans = store.read_with_versions(run.second, HOOK, LAYER)
    assert_made_by(run, range(len(rows)), run.versions, rows)
    assert spans == run.spans == store.weight_versions(run.second, "attn_pattern", LAYER)
    assert store.weight_versions(run.second, "routed_experts") == run.spans[1:]
    for hook, layer in ((HOOK, LAYER), ("routed_experts", None)):
        assert store.sample_weight_versions(run.sample, hook, layer) == run.spans
    window = {"start": run.change - 1, "end": run.change + 1}
    expected = [("v1", run.change - 1, run.change), ("v2", run.change, run.change + 1)]
    assert store.sample_weight_versions(run.sample, HOOK, LAYER, **window) == expected


def test_sql_knows_the_version_of_each_row(store, run):
    query = "SELECT position, weight_version, vector FROM request_vectors WHERE request_id = {id:String}"
    rows = store.sql(f"{query} AND hook = '{HOOK}' ORDER BY position", {"id": run.second}).rows
    assert [version for _, version, _ in rows] == run.versions
    assert_made_by(run, *zip(*rows, strict=True))
    query = "SELECT weight_version, min(position), max(position) + 1 FROM expert_choices"
    ids = {"ids": [run.first, run.second]}
    assert store.sql(query + " WHERE request_id IN {ids:Array(String)} GROUP BY 1 ORDER BY 1", ids).rows == run.spans


def test_an_export_of_one_version_has_only_its_rows(telemetry, run, tmp_path):
    path, said = export(telemetry, tmp_path, "--session", run.session_id, "--weight-version", "v2")
    with safe_open(path, "numpy") as file:
        positions, values = file.get_tensor("position"), file.get_tensor("values")
    assert positions.tolist() == [*range(run.change, len(run.versions))]
    assert_made_by(run, positions, ["v2"] * len(positions), values)
    assert f"Left out {run.change} rows of weight version 'v1'" in said


def test_exported_files_mark_each_row(telemetry, run, tmp_path):
    with safe_open(export(telemetry, tmp_path / "tensors", run.second)[0], "numpy") as file:
        names = json.loads(file.metadata()["weight_versions"])
        assert [names[index] for index in file.get_tensor("weight_version_index")] == run.versions
    table = pq.read_table(export(telemetry, tmp_path / "table", run.second, "--format", "parquet")[0]).to_pydict()
    assert table["weight_version"] == run.versions
    assert_made_by(run, table["position"], table["weight_version"], table["values"])


@pytest.mark.parametrize(("only", "workers"), [(None, 0), ("v1", 0), pytest.param(None, 1, marks=pytest.mark.slow)])
def test_batches_mark_each_row(store, run, only, workers):
    dataset = ActivationDataset(store, [run.second], HOOK, LAYER, batch_size=7, weight_version=only)
    seen = []
    for batch in DataLoader(dataset, batch_size=None, num_workers=workers):
        activations, _, positions, request_ids = batch
        assert_made_by(run, positions, batch.weight_versions, activations.numpy())
        assert set(request_ids) == {run.second}
        seen += positions.tolist()
    assert sorted(seen) == [*range(run.change if only else len(run.versions))]


def test_the_page_says_which_weights_made_its_maps(telemetry, run):
    data = gather(telemetry, run.second)
    assert [tuple(span) for span in data["rowVersions"]] == run.spans
    assert any("several weight versions: 'v1', 'v2'" in note for note in data["notes"])


def test_an_audit_compares_only_what_its_weights_made(store, run):
    model = load(run.folders["v2"])
    report = audit(store, run.second, model)
    assert report.clean and report.expert_flip_share == 0, report.verdict
    assert [(each.weight_version, each.start, each.end) for each in report.left_out] == run.spans[:1]
    assert f"Left out: the rows at positions [0, {run.change}) are from weight version 'v1'." in report.notes
    assert {each.hook for each in report.comparisons} >= {HOOK, "attn_pattern", "final_logits", "router_experts"}

    perturb(model.model.layers[LAYER].self_attn.o_proj.weight, 0.01)
    report = audit(store, run.second, model)
    assert (report.clean, report.first_layer, report.first_position) == (False, LAYER, run.change)


def test_stale_weights_do_not_pass_on_the_prefix_that_they_made(store, run):
    stale = load(run.folders["v1"])
    report = audit(store, run.second, stale)
    assert not report.clean and [cause.kind for cause in report.causes] == ["weights"] and "'v2'" in report.verdict
    report = audit(store, run.second, stale, weight_version="v1")
    assert report.clean and not report.logprob_gaps
    with pytest.raises(NotFoundError, match="are from weight version 'v2'"):
        audit(store, run.second, stale, weight_version="v3")


@pytest.mark.parametrize("version", ["v1", "v2"])
def test_a_sessions_audit_keeps_to_the_turns_of_its_weights(store, run, version):
    own, other = (run.first, run.second) if version == "v1" else (run.second, run.first)
    model = load(run.folders[version])
    report = audit_session(store, run.session_id, model)
    assert report.clean and [turn.request_id for turn in report.turns] == [own] and len(report.logprob_gaps) == 10
    assert [*report.turns_left_out] == [other] and report.verdict.startswith("In 1 of 2 recorded turns")
    assert repr(version) in report.verdict

    perturb(model.model.layers[LAYER].self_attn.o_proj.weight, 0.01)
    report = audit_session(store, run.session_id, model)
    assert (report.clean, report.weight_version, report.first_layer) == (False, version, LAYER)
