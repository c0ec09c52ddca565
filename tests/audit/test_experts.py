"""A mixture of experts, in single requests and in sessions."""

import json

import numpy as np
import pytest
import torch

from rolltap.audit import audit, audit_session
from rolltap.client import Capture, NotFoundError
from tests.audit.planting import PROMPT, load, perturb, sample, sampler
from tests.support import reference


@pytest.fixture(scope="module")
def client(tiny_moe, telemetry):
    with sampler(tiny_moe, telemetry) as client:
        yield client


def test_a_changed_router_flips_experts(store, client, tiny_moe, tmp_path):
    rollout = sample(client, routed_experts=True, routed_experts_start=2)
    model = load(tiny_moe)
    report = audit(store, rollout.request_id, model)
    assert report.clean and report.expert_flip_share == 0

    perturb(model.model.layers[1].mlp.gate.weight, 0.5)
    model.save_pretrained(tmp_path)
    ours = reference.routed_experts(str(tmp_path), [*PROMPT, *rollout.token_ids[:-1].tolist()])[2:, 1:]
    pairs = zip(rollout.routed_experts[:, 1:].reshape(-1, 2), ours.reshape(-1, 2), strict=True)
    report = audit(store, rollout.request_id, model)
    assert report.expert_flip_share == np.mean([len({*theirs} - {*own}) / 2 for theirs, own in pairs]) > 0
    assert (report.first_hook, report.first_layer) == ("router_experts", 1)


def test_flips_at_near_ties_are_noise_and_hide_no_fault(store, client, tiny_moe):
    rollout = sample(client, routed_experts=True, max_tokens=200)
    model = load(tiny_moe, torch.bfloat16)
    report = audit(store, rollout.request_id, model)
    assert report.clean and report.expert_flips > 0, report.verdict
    perturb(model.model.layers[2].self_attn.o_proj.weight, 0.3)
    assert audit(store, rollout.request_id, model).first_layer == 2


def test_ties_are_allowed_for_without_stored_experts(store, client, tiny_moe):
    report = audit(store, sample(client, max_tokens=200).request_id, load(tiny_moe, torch.bfloat16))
    assert report.clean and report.expert_flip_share is None and "Store routed_experts" in report.notes[0]


def test_a_session(store, client, tiny_moe):
    session, messages, ids = client.create_session(extend_after_length=True), [], []
    for text in ("The fox", "The dog"):
        messages.append({"role": "user", "content": text})
        reply = session.chat(messages, max_tokens=4, seed=1, ignore_eos=True, capture=Capture(["resid_post"]))
        messages.append(reply.message)
        ids.append(store.request(reply.rollout.request_id, wait=30).request_id)
    model = load(tiny_moe)
    report = audit_session(store, session.id, model)
    assert report.clean and [turn.request_id for turn in report.turns] == ids and len(report.logprob_gaps) == 8
    assert json.loads(report.to_json()).keys() == json.loads(report.turns[0].to_json()).keys()

    perturb(model.model.layers[2].self_attn.o_proj.weight, 0.01)
    report = audit_session(store, session.id, model)
    assert (report.request_id, report.first_layer) == (ids[0], 2) and report.verdict.startswith("In turn 0,")
    with pytest.raises(NotFoundError, match="no records"):
        audit_session(store, "unknown", model)
