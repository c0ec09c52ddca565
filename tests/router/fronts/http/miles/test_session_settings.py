"""What a session made over HTTP keeps for its trainer, whatever its agent asks for."""

import pytest

from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SELECTED, SAMPLING_MASK_MODE_SUPPORT

MODES = {"selected": SAMPLING_MASK_MODE_SELECTED, "support": SAMPLING_MASK_MODE_SUPPORT}


def create(client, **body):
    reply = client.http.post("/sessions", json=body)
    assert reply.status_code == 200, reply.text
    return client.session(reply.json()["session_id"])


def ask(client, session, turns=0, route="chat/completions", **fields):
    """Sends the question that follows `turns` earlier ones."""
    question, answer = {"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Fine."}
    body = {"input" if route == "responses" else "messages": [question, answer] * turns + [question], **fields}
    return client.http.post(f"/sessions/{session.id}/v1/{route}", json=body)


@pytest.mark.parametrize("route", ["chat/completions", "responses"])
@pytest.mark.parametrize("asking", [{}, {"return_sampling_mask": True}])
@pytest.mark.parametrize(("mode", "other"), [("support", "selected"), ("selected", "support")])
def test_the_first_turn_sets_the_mode_of_the_routers_mask(serve, worker, route, asking, mode, other):
    client = serve(worker, replay=("sampling_mask",))
    session = create(client, top_k=5)
    assert ask(client, session, 0, route, sampling_logprobs_mode=mode, **asking).status_code == 200
    assert ask(client, session, 1, route, **asking).status_code == 200
    refused = ask(client, session, 2, route, sampling_logprobs_mode=other, **asking)
    assert refused.status_code == 400 and mode in refused.text
    assert [each.outputs.sampling_mask for each in worker.submissions] == [MODES[mode]] * 2
    [sample] = session.samples()
    assert (len(sample.turns), sample.sampling_mask.mode) == (2, mode)


def test_the_first_turn_over_grpc_sets_the_mode_too(serve, worker):
    session = serve(worker, replay=("sampling_mask",)).create_session(top_k=5)
    reply = session.chat([{"role": "user", "content": "Hi"}], sampling_mask="support")
    assert reply.rollout.sampling_mask.mode == "support"


def test_a_mode_that_cannot_apply_is_refused(serve, worker):
    client = serve(worker)
    for session, field in [
        (client.create_session(top_k=5, sampling_mask="selected"), "sampling_mask"),
        (create(client, top_k=5), "sampling_logprobs_mode"),
    ]:
        refused = ask(client, session, sampling_logprobs_mode="support")
        assert refused.status_code == 400 and field in refused.text
    assert not worker.submissions


@pytest.mark.parametrize("name", ["evalution", "evaluation", "extend_after_length"])
def test_a_null_hides_no_mistake(client, name):
    refused = client.http.post("/sessions", json={name: None})
    assert refused.status_code == 400 and name in refused.json()["error"]
    assert not list(client.sessions())


def test_a_null_leaves_an_optional_setting_unset(client):
    session = create(client, temperature=None, top_logprobs=None)
    refused = client.http.post(f"/sessions/{session.id}/samples", json={"max_seq_length": None})
    assert refused.status_code == 400 and "max_seq_length" in refused.text


@pytest.mark.parametrize(("flags", "body"), [({}, {"top_logprobs": 128}), ({"session_top_logprobs": 128}, {})])
def test_the_trainer_gets_its_candidates_and_the_agent_its_own(serve, worker, flags, body):
    client = serve(worker, **flags)
    session = create(client, **body)
    [silent] = ask(client, session).json()["choices"]
    [curious] = ask(client, session, 1, logprobs=True, top_logprobs=2).json()["choices"]
    assert silent["logprobs"] is None
    assert {len(entry["top_logprobs"]) for entry in curious["logprobs"]["content"]} == {2}
    [sample] = session.samples()
    assert len(sample.turns) == 2 and sample.top_token_ids.shape[1] == 128
    assert (sample.top_token_ids[sample.loss_mask == 1] >= 0).all()


def test_the_routers_default_candidates_spare_other_sessions(serve, worker):
    client = serve(worker, session_top_logprobs=128)
    for body in ({"evaluation": True}, {"top_logprobs": 0}, {"top_logprobs": 3}):
        ask(client, create(client, **body))
    assert [each.outputs.top_logprobs for each in worker.submissions] == [0, 0, 3]
