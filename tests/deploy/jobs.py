"""What a user does with a deployment."""

from rolltap.client import Capture
from tests.support import reference
from tests.support.services import eventually
from tests.web.visitor import Visitor

PROMPT = [5, 9, 33, 12, 7, 21]


def await_workers(admin, count=1):
    eventually(lambda: [worker.state for worker in admin.workers()] == ["serving"] * count)


def check_capture(client, store, model):
    [rollout] = client.generate([PROMPT], max_tokens=5, ignore_eos=True, capture=Capture(["resid_post"], [1]))
    reference.assert_logprobs(check_rows(rollout, store, model).logprobs(), rollout.token_ids, rollout.logprobs)


def check_rows(rollout, store, model):
    solo = reference.solo(model, rollout.prompt_token_ids, rollout.token_ids)
    reference.assert_close(store.read(rollout.request_id, "resid_post", 1, wait=120), solo.resid_post[1])
    return solo


def check_ui(address, token):
    """Call it after `check_capture`, whose rollout it must find."""
    with Visitor(base_url=f"http://{address}", trust_env=False, timeout=120) as ui:
        ui.page("/", 401)
        ui.post("/login", data={"token": token})
        assert ui.page("/search").column("length") == ["5"]


def check_session(writer, reader):
    session = writer.create_session()
    rollout = session.chat([{"role": "user", "content": "Hi"}], max_tokens=3).choices[0].rollout
    assert [turn.request_id for turn in reader.session(session.id).turns()] == [rollout.request_id]
