"""An environment that has only HTTP makes a session and rewards it."""

import pytest

from tests.router.fronts.http.miles.test_routes import fetch
from tests.router.fronts.http.miles.test_session_settings import create
from tests.router.fronts.http.wire import ask, choices_of
from tests.router.sessions.script import trained, user


def annotate(client, session, headers=None, **body):
    return client.http.post(f"/sessions/{session.id}/annotations", json=body, headers=headers)


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_names_the_turn_that_a_reward_reaches(client, worker, stream):
    worker.says = "{} it is.<|im_end|>"
    session = create(client, metadata={"task": 3})
    completions = client.openai.with_options(default_headers={"X-Session-ID": session.id}).chat.completions
    if stream:
        with completions.stream(model="m", messages=[user("Hi")], n=2) as events:
            reply = events.get_final_completion()
    else:
        reply = completions.create(model="m", messages=[user("Hi")], n=2)
    for choice in reply.choices:
        assert annotate(client, session, request_id=choice.request_id, reward=choice.index).status_code == 204
    annotate(client, session, reward=0.5, metadata={"passed": True})
    samples = session.samples()
    assert {trained(sample)[0][0]: sample.turns[0].reward for sample in samples} == {"0": 0, "1": 1}
    assert [(each.session_reward, each.metadata) for each in samples] == [(0.5, {"task": 3, "passed": True})] * 2


def test_the_records_and_miless_file_show_each_turns_reward(client):
    session = create(client)
    first = ask(client, "responses", session).json()["id"]
    history = [user("Hi"), {"role": "assistant", "content": "Fine."}, user("Go on")]
    [second] = choices_of(client, "chat", session, messages=history)
    annotate(client, session, request_id=first, reward=0.25, metadata={"tool": "ls"})
    annotate(client, session, reward=1)
    shown = client.http.get(f"/sessions/{session.id}").json()
    own = {"reward": 0.25, "metadata": {"tool": "ls"}}
    assert shown["annotation"] == {"reward": 1, "metadata": {}}
    assert [record.get("annotation") for record in shown["records"]] == [own, None]

    tensors, meta = fetch(client, session)
    metadata, tokens = meta["samples"][0]["metadata"], tensors["tokens.0"].tolist()
    turns = metadata["turn_annotations"]
    replies = [tokens[turn.pop("start") : turn.pop("end")] for turn in turns]
    assert replies[0] == replies[1] and 2 * len(replies[0]) == tensors["loss_mask.0"].sum()
    assert turns == [{"request_id": first, **own}, {"request_id": second["request_id"], "reward": None, "metadata": {}}]
    assert metadata["session_reward"] == 1


def test_a_bad_annotation_or_a_late_repeat_changes_nothing(client):
    session, key = create(client), {"Idempotency-Key": "k"}
    ask(client, "chat", session)
    for headers, reward in [(key, 1), (None, 2), (key, 1)]:
        assert annotate(client, session, headers, reward=reward).status_code == 204
    for body, status, word in [
        ({"request_id": "nobody"}, 404, "nobody"),
        ({"request_id": None}, 400, "request_id"),
        ({"request_id": ""}, 400, "request_id"),
        ({"reward": "1"}, 400, "reward"),
        ({"reward": True}, 400, "reward"),
        ({"turn": 0}, 400, "turn"),
        ({"metadata": {"log": "x" * 300_000}}, 400, "metadata"),
    ]:
        refused = annotate(client, session, **{"reward": 3, **body})
        assert refused.status_code == status and word in refused.json()["error"]
    assert session.samples()[0].reward == 2


def test_a_session_made_over_http_locks_sampling_and_keeps_repeats(client, worker):
    session = create(client, temperature=0.7, min_p=0.25, max_tokens=4, lock_sampling=True, keep_repeated_prompts=True)
    for route in ("chat", "responses"):
        assert ask(client, route, session, temperature=0, min_p=0.5).status_code == 200
    sent = [(each.sampling.temperature, each.sampling.min_p, each.sampling.max_tokens) for each in worker.submissions]
    assert sent == [(0.7, 0.25, 4)] * 2
    assert len(fetch(client, session)[1]["samples"]) == 2
