"""Files are read back by their formats' own libraries, and compared with the bytes that were sent."""

import errno
import json

import ml_dtypes
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors import safe_open
from typer.testing import CliRunner

from rolltap._wire.channels import MIB
from rolltap.cli.main import app
from rolltap.client import Ablate
from rolltap.client._edits import edit_messages
from rolltap.export.safetensors_shard import SafetensorsShard
from rolltap.v1.telemetry_pb2 import ATTENTION_PATTERN, WriteRequest
from tests.telemetry.messages import HOOK, batch, record, values

FORMATS = pytest.mark.parametrize("form", ["safetensors", "parquet"])


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def export(telemetry, out):
    def call(*arguments, fails=None, **environment):
        arguments = ["export", "--telemetry", telemetry, "--output", *map(str, (out, *arguments))]
        result = CliRunner().invoke(app, arguments, env=environment)
        if fails:
            assert result.exit_code and fails in f"{result.exception} {result.output}"
        else:
            assert result.exit_code == 0, (result.exception, result.output)
        return result

    return call


def safetensors_rows(path):
    with safe_open(path, "pt") as file:
        ids = json.loads(file.metadata()["request_ids"])
        about, tensor = json.loads(file.metadata()["rolltap"]), file.get_tensor("values")
        columns = [file.get_tensor(name).tolist() for name in ("request_index", "position", "token_id")]
    assert (str(tensor.dtype), list(tensor.shape[1:])) == (f"torch.{about['dtype']}", about["shape"])
    data = tensor.reshape(len(tensor), -1).view(torch.uint8).numpy()
    return [((ids[index], at), (token, row.tobytes())) for index, at, token, row in zip(*columns, data, strict=True)]


def parquet_rows(path):
    file = pq.ParquetFile(path)
    table, about = file.read(), json.loads(file.schema_arrow.metadata[b"rolltap"])
    flat, shape = table["values"].combine_chunks(), []
    while pa.types.is_fixed_size_list(flat.type):
        flat, shape = flat.flatten(), [*shape, flat.type.list_size]
    assert shape == about["shape"]
    data = flat.to_numpy().reshape(len(table), -1)
    if about["dtype"] == "bfloat16":
        assert not data.view(np.uint16)[:, ::2].any()
        data = data.view(np.uint16)[:, 1::2]
    columns = [table[name].to_pylist() for name in ("request_id", "position", "token_id")]
    return [((name, at), (token, row.tobytes())) for name, at, token, row in zip(*columns, data, strict=True)]


def exported(out):
    found = {}
    for series in json.loads((out / "_manifest.json").read_text())["series"]:
        paths = [out / series["folder"] / file["name"] for file in series["files"]]
        assert sorted((out / series["folder"]).iterdir()) == paths
        parts = [(parquet_rows if path.suffix == ".parquet" else safetensors_rows)(path) for path in paths]
        assert [len(part) for part in parts] == [file["rows"] for file in series["files"]]
        rows = found[series["hook"], series["layer"]] = {key: row for part in parts for key, row in part}
        assert len(rows) == sum(map(len, parts)) == series["rows"]
    return found


@FORMATS
def test_every_bit_arrives(run, export, out, form):
    halves = np.arange(1 << 16, dtype=np.uint16).reshape(16, 64, 64)  # every value, each NaN included
    bits = np.random.default_rng(0).integers(1 << 63, size=(16, 5))
    arrays = {
        ("bf16", 0): halves.view(ml_dtypes.bfloat16),
        ("f16", 0): halves.view(np.float16),
        ("f32", 0): bits.view(np.float32),
        ("f64", None): bits.view(np.float64),
        ("../a:norm", 3): values(16),
        ("i32", None): bits.astype(np.int32),
        ("i64", None): bits,
    }
    export(run.add(arrays, start=3), "--format", form)
    assert exported(out) == run.expected
    assert [path.name for path in out.parent.iterdir()] == ["out"]


@FORMATS
def test_windows_and_shards_cut_requests_anywhere(run, export, out, form):
    for length in (700, 1, 90):
        run.add({(HOOK, 0): values(length, 1024, seed=length)})
    export("--model", run.model, "--shard-mb", 1, "--format", form)
    assert exported(out) == run.expected
    sizes = [path.stat().st_size for path in out.rglob(f"*.{form}")]
    assert len(sizes) == 4 and max(sizes) < MIB + 4096
    if form == "parquet":
        assert pq.read_table(out)["layer"].to_pylist() == [0] * 791


@FORMATS
def test_a_labelled_run_comes_with_its_scores_updates_and_readouts(run, store, export, out, form):
    labels, ids = {"run": run.model, "step": "1"}, []
    for order, edits in ((1, []), (2, edit_messages([Ablate(HOOK, 0)]))):
        arrays = {(HOOK, 0): values(4, 2), ("readout/a.1", None): values(4, seed=order)}
        ids.insert(0, run.add(arrays, labels=labels, group_id="g", edits=edits, stamp=f"same@{order}.{order:016}"))
    store.annotate(ids[:1], reward=[0.5])
    expected = dict(run.expected["readout/a.1", None])
    run.add({("readout/a.1", None): values(4)}, labels={"run": run.model, "step": "2"})
    export("--label", f"run={run.model}", "--label", "step=1", "--hook", "readout/a.1", "--format", form)
    assert exported(out) == {("readout/a.1", None): expected}

    lines = {
        line.pop("request_id"): line for line in map(json.loads, (out / "_requests.jsonl").read_text().splitlines())
    }
    both = {"labels": labels, "group_id": "g", "prompt_length": 2}
    assert lines == {
        ids[0]: {**both, "scores": {"reward": 0.5}, "edited": True},
        ids[1]: {**both, "scores": {}, "edited": False},
    }
    if form == "parquet":
        table = pq.read_table(out).to_pydict()
        assert set(table["hook"]) == {"readout/a.1"}
        found = zip(
            *(table[name] for name in ("request_id", "weight_version", "update_id", "update_order")), strict=True
        )
    else:
        with safe_open(out / "hook=readout%2Fa.1/000000.safetensors", "numpy") as file:
            lists = {name: json.loads(text) for name, text in file.metadata().items()}
            updates = [*zip(lists["weight_versions"], lists["update_ids"], lists["update_orders"], strict=True)]
            rows = zip(file.get_tensor("request_index"), file.get_tensor("weight_version_index"), strict=True)
            found = [(lists["request_ids"][request], *updates[update]) for request, update in rows]
    assert set(found) == {(ids[0], "same", f"{2:016}", 2), (ids[1], "same", f"{1:016}", 1)}


def test_hooks_and_layers_narrow_it(run, export, out):
    run.add({site: values(4, 2) for site in [(HOOK, 0), (HOOK, 1), ("mlp_out", 0), ("q", 1), ("embed", None)]})
    other = run.add({("k", 0): values(4, 2)})
    export("--model", run.model, "--hook", HOOK, "--hook", "typo", fails="no selected request has 'typo'")
    export("--model", run.model, "--layers", "1,7", fails="no selected request has layer 7")
    export(other, "--hook", HOOK, fails="has no 'resid_post'")
    hooks = ("--hook", HOOK, "--hook", "embed", "--hook", "blocks.0.hook_mlp_out")
    result = export("--model", run.model, *hooks, "--layers", 1, TTY_COMPATIBLE="1")
    assert exported(out) == {site: run.expected[site] for site in [(HOOK, 1), ("embed", None), ("mlp_out", 0)]}
    assert "1 exported, 0 incomplete, 1 without such rows" in result.stdout
    assert "12/12" in result.stderr


def test_shared_rows_can_be_left_out(run, export, out):
    rows = values(6, 2)
    first = run.add({(HOOK, 0): rows})
    second = run.add({(HOOK, 0): rows}, shares=(first, 4))
    export(first, second, second, "--skip-shared")
    assert list(exported(out)[HOOK, 0]) == [*((first, at) for at in range(6)), (second, 4), (second, 5)]
    export(first, second, "--output", out / "all")
    assert exported(out / "all") == run.expected


def test_missing_rows_stop_it_unless_they_are_skipped(run, export, out):
    whole, holed = run.add({(HOOK, 0): values(9, 2)}), run.add({(HOOK, 0): values(9, 2)}, lost=(3, 5))
    export(whole, holed, fails="positions [3, 5) are missing")
    assert not out.exists()
    result = export(whole, holed, "unknown", "--skip-incomplete")
    assert exported(out) == run.expected
    assert [line.split("'")[1] for line in result.stderr.splitlines()] == [holed, "unknown"]
    assert list(json.loads((out / "_manifest.json").read_text())["skipped"]) == [holed, "unknown"]


def test_a_failure_part_way_leaves_nothing(run, export, out, monkeypatch):
    ids = [run.add({(HOOK, 0): values(300, 1024)}), run.add({(HOOK, 0): values(2, 8)})]
    out.mkdir()
    export(*ids, "--shard-mb", 1, fails="is float32 [8] in request")
    assert not list(out.iterdir())

    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(SafetensorsShard, "finish", full)
    export(ids[1], fails="No space left on device")
    assert not list(out.iterdir())


def test_it_never_overwrites(run, export, out):
    out.mkdir()
    (out / "mine").write_text("kept")
    export(run.add({(HOOK, 0): values(2, 2)}), fails="not an empty folder")
    assert [path.read_text() for path in out.iterdir()] == ["kept"]


@pytest.mark.parametrize("hook", ["attn_pattern", "another_producers_name"])
def test_attention_is_refused_by_name(run, export, out, hook):
    rows = batch(run.model, np.ones((3, 2, 3), np.float32), hook=hook)
    rows.tensors[0].attention = ATTENTION_PATTERN
    run.stub.Write(WriteRequest(batches=[rows], records=[record(run.model, 3, hook=hook)]))
    export(run.model, fails=f"{hook!r} is attention")
    assert not out.exists()


def test_bad_selections_are_named(run, export):
    export("--model", run.model, fails="no request matches")
    export("a", "--model", "m", fails="not both")
    export("a", "--label", "run=a", fails="not both")
    export("--layers", "x", fails="neither a layer nor a range")
    export(run.add({(HOOK, 0): values(1, 300_000)}), "--shard-mb", 1, fails="too small for one row")


@FORMATS
def test_only_the_owner_may_read_it(run, export, out, form):
    name = run.add({(HOOK, 0): values(2, 2)})
    out.mkdir()
    out.chmod(0o755)
    export(name, "--format", form)
    export(name, "--format", form, "--output", out / "new" / "folder")
    assert {(path.is_dir(), path.stat().st_mode & 0o777) for path in out.rglob("*")} == {(True, 0o700), (False, 0o600)}
    assert out.stat().st_mode & 0o777 == 0o755
