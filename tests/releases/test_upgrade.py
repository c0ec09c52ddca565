"""The two promises to users: stored data keeps opening, and a program written for a release keeps working."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import redis
import torch
from numpy.testing import assert_allclose, assert_equal
from safetensors.numpy import load_file
from transformers import AutoModelForCausalLM

from rolltap.client import Client, ConflictError, TelemetryClient
from tests.releases.conftest import STORES
from tests.support.canned import CannedWorker, router
from tests.support.services import eventually, in_process
from tests.support.templates import template_path

pytestmark = pytest.mark.slow

each_store = pytest.mark.parametrize("store", STORES)


@pytest.fixture(scope="module")
def upgraded(today, site):
    """Today's services on the release's data, after a pause that outlasted every session's time to live."""
    shutil.copytree(site.folder / "sqlite/sessions", site.folder / "copy/sessions")
    with closing(sqlite3.connect(site.folder / "sqlite/sessions/sessions.sqlite")) as db, db:
        assert db.execute("UPDATE sessions SET deadline = 1").rowcount
    with redis.Redis.from_url(site.valkey) as server:
        assert server.zadd("rolltap:deadlines", {site.jobs["valkey"]["session"]: 1}, ch=True, xx=True)
    with today.services(site, "--weight-version", "step-1") as services:
        yield services


@each_store
@pytest.mark.parametrize("client", ["release", "today"])
def test_everything_that_the_release_stored_reads_the_same(upgraded, site, store, client, request):
    found = request.getfixturevalue(client).trainer("read", upgraded, store, site.folder / f"{store}.json")
    assert found["deleted"] and len(found["samples"]) == 3 and all(found["sql"].values())
    assert list((site.folder / store).glob("sessions/parts-*/*/*"))
    assert_equal(found, site.stored[store])


def test_the_releases_folders_become_private(upgraded, site):
    for folder in ("sqlite", "sqlite/sessions", "sqlite/telemetry", "valkey/sessions"):
        assert not (site.folder / folder).stat().st_mode & 0o077
    assert not [path for path in (site.folder / "sqlite/sessions").rglob("*") if path.stat().st_mode & 0o077]


def test_an_export_has_all_that_the_releases_had(today, upgraded, site):
    for kind in ("safetensors", "parquet"):
        before, after = site.folder / kind, site.folder / f"{kind}-today"
        flags = ["--telemetry", upgraded.telemetry, "--hook", "resid_post", "--format", kind, "-o", after]
        today.python("-m", "rolltap.cli", "export", *site.jobs["sqlite"]["requests"], *flags)
        files = [path.relative_to(before) for path in before.rglob(f"*.{kind}")]
        assert len(files) == 2
        for file in files:
            old, new = (
                load_file(path) if kind == "safetensors" else pq.read_table(path).to_pydict()
                for path in (before / file, after / file)
            )
            assert_equal({name: new[name] for name in old}, old)
        old, new = (json.loads((path / "_manifest.json").read_text()) for path in (before, after))
        assert old.keys() <= new.keys()


@each_store
def test_the_releases_session_goes_on(upgraded, site, store):
    job, before = site.jobs[store], site.stored[store]["samples"][-1]
    with Client(upgraded.routers[store]) as client, TelemetryClient(upgraded.telemetry) as telemetry:
        session = client.session(job["session"])
        session.chat([*job["history"], {"role": "user", "content": "And then?"}])
        sample = session.samples()[-1]
        rows = telemetry.read(sample.turns[-1].request_id, "resid_post", layer=2, wait=60)
    assert (len(sample.turns), sample.reward) == (3, 1)
    assert_equal(sample.token_ids[: len(before["token_ids"])], before["token_ids"])
    assert_equal(rows[: len(before["rows"])], before["rows"])
    assert len(rows) == len(sample.token_ids) - 1


def test_the_releases_store_keeps_its_weight_version_and_its_tokenizer(upgraded, site, tmp_path):
    other = Path(shutil.copytree(site.model, tmp_path / "other"))
    tokenizer = json.loads((other / "tokenizer.json").read_text())
    names = [name for name, token_id in tokenizer["model"]["vocab"].items() if token_id > 2]
    tokenizer["model"]["vocab"] |= {name: 3 + place for place, name in enumerate(reversed(names))}
    (other / "tokenizer.json").write_text(json.dumps(tokenizer))
    job, updated = site.jobs["sqlite"], f"grpc://127.0.0.1:{site.worker_ports['sqlite']}"
    settings = {"model": str(other), "data_dir": site.folder / "copy", "chat_template": template_path("qwen3")}
    with (
        in_process(CannedWorker(site.model).listening()) as outdated,
        router(updated, outdated, **settings) as address,
        Client(address) as client,
    ):
        eventually(
            lambda: [(each.state, each.weight_version) for each in client.workers()] == [("serving", "step-1")] * 2
        )
        with pytest.raises(ConflictError, match="another tokenizer"):
            client.session(job["session"]).chat([*job["history"], {"role": "user", "content": "And then?"}])


@each_store
def test_the_releases_client_gets_right_values_from_todays_services(release, upgraded, site, store, tmp_path):
    release.trainer("work", upgraded, store, tmp_path / "job.json")
    found = release.trainer("read", upgraded, store, tmp_path / "job.json")
    assert found["deleted"] and found["rewards"].tolist() == [0.5, 1]
    model = AutoModelForCausalLM.from_pretrained(site.model, dtype=torch.float32)
    assert len(found["requests"]) == 8
    for request in found["requests"].values():
        tokens = torch.tensor(np.concatenate([request["prompt_token_ids"], request["token_ids"]])).long()
        with torch.no_grad():
            plain = model(tokens[None, :-1], output_hidden_states=True)
        logprobs = plain.logits[0].log_softmax(-1).gather(1, tokens[1:, None])[-len(request["token_ids"]) :, 0]
        assert_allclose(request["logprobs"], logprobs, atol=1e-3)
        assert_allclose(request["rows"]["resid_post", 0], plain.hidden_states[1][0], atol=1e-3)
