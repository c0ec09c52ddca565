"""Audits of rollouts that have labels, readouts and edits."""

import json
import uuid

import numpy as np
import pytest
import torch
from typer.testing import CliRunner

from rolltap.audit import audit, audit_labelled
from rolltap.cli.main import app
from rolltap.client import Ablate, InvalidRequestError, NotFoundError, Steer
from tests.audit.planting import perturb, sample
from tests.page.stored import Stored

VECTOR = np.random.default_rng(0).standard_normal(32)
EDITS = [
    Steer("resid_post", 0, vector=VECTOR, scale=2, tokens="output"),
    Ablate("mlp_out", 1, start=2, end=5),
    Ablate("final_ln", direction=VECTOR),
]


def test_an_edited_rollout_agrees_with_its_own_model_and_with_no_other(store, client, model):
    rollout = sample(client, ("resid_post", "mlp_out"), edits=EDITS, readouts=["entropy"])
    assert rollout.logprobs.tolist() != sample(client).logprobs.tolist()
    before = model(torch.arange(9)[None]).logits
    report = audit(store, rollout.request_id, model)
    assert report.verdict == "The model agrees with the sampler within rounding noise."
    assert torch.equal(model(torch.arange(9)[None]).logits, before)

    perturb(model.model.layers[1].self_attn.o_proj.weight, 1)
    assert audit(store, rollout.request_id, model).first_layer == 1
    del model.model.layers[1]
    model.config.num_hidden_layers = 1
    with pytest.raises(InvalidRequestError, match=r"^edits.*layer"):
        audit(store, rollout.request_id, model)


def test_labels_choose_the_requests(store, client, model, telemetry, tiny_llama):
    run = uuid.uuid4().hex
    ids = [sample(client, seed=seed, labels={"run": run, "step": seed // 2}).request_id for seed in range(4)]
    for request_id in ids:
        store.request(request_id, wait=30)
    teacher = Stored(telemetry, [1], [2], [-9], model="teacher", scored=True, labels={"run": run, "step": "0"})
    teacher.record.request_time.GetCurrentTime()
    teacher.send()
    report = audit_labelled(store, {"run": run, "step": 0}, model)
    assert report.clean and [each.request_id for each in report.turns] == ids[:2] and len(report.logprob_gaps) == 24
    with pytest.raises(NotFoundError, match="no request has the labels"):
        audit_labelled(store, {"run": run, "step": 2}, model)

    flags = ["--telemetry", telemetry, "--model", tiny_llama, "--label", f"run={run}", "--limit", "1", "--json"]
    printed = json.loads(CliRunner().invoke(app, ["audit", *flags]).stdout)
    assert [each["request_id"] for each in printed["turns"]] == ids[3:] and "newest 1" in printed["notes"][0]
    assert CliRunner().invoke(app, ["audit", ids[0], *flags]).exit_code == 2

    perturb(model.lm_head.weight, 1)
    assert audit_labelled(store, {"run": run}, model).verdict.startswith(f"In request {ids[0]}, logprobs first differ")
