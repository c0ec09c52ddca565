"""An aborted reply on OpenAI's routes, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.router.sessions.script import TOKENIZER, user
from tests.support.services import eventually, in_process
from tests.support.sglang import FakeSglang

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client discourages text completions


def chat(agent, **fields):
    return agent.chat.completions.create(model="m", messages=[user("Hi")], **fields)


def complete(agent, **fields):
    return agent.completions.create(model="m", prompt="Hi", **fields)


def respond(agent, **fields):
    return agent.responses.create(model="m", input="Hi", **fields)


TEXT = {
    chat: lambda reply: reply.choices[-1].message.content,
    complete: lambda reply: reply.choices[-1].text,
    respond: lambda reply: reply.output_text,
}
ROUTES = [(chat, False), (chat, True), (complete, False), (respond, False), (respond, True)]


def agent_of(client, session, **options):
    path = f"/sessions/{session.id}" if session else ""
    return client.openai.with_options(base_url=f"{client.url}{path}/v1", **options)


@pytest.mark.parametrize(("ask", "in_session"), ROUTES)
def test_the_sdk_asks_again_and_gets_the_whole_reply(client, worker, ask, in_session):
    session = client.create_session() if in_session else None
    agent = agent_of(client, session, max_retries=2, default_headers={"Idempotency-Key": "turn-1"})
    worker.held = True
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(ask, agent)
        eventually(lambda: worker.running)
        client.abort_all()
        eventually(lambda: len(worker.submissions) == 2 or reply.done())
        worker.held = False
        assert TEXT[ask](reply.result()) == "Fine."
    if session:
        [sample] = session.samples()
        assert TOKENIZER.decode(sample.token_ids[sample.loss_mask == 1]) == worker.says


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("ask", "in_session"), ROUTES)
def test_an_abort_before_the_first_event_is_a_503(client, worker, ask, in_session, stream):
    worker.says, worker.ending = "F", "FINISH_REASON_ABORT"
    agent = agent_of(client, client.create_session() if in_session else None)
    with pytest.raises(openai.InternalServerError) as failure:
        ask(agent, stream=stream, **({} if ask is respond else {"n": 2}))
    assert (failure.value.status_code, failure.value.response.headers["Retry-After"]) == (503, "1")
    assert "aborted" in failure.value.response.text


@pytest.mark.parametrize(("ask", "in_session"), ROUTES)
def test_an_abort_in_mid_stream_raises(client, worker, ask, in_session):
    worker.held = True
    stream = ask(agent_of(client, client.create_session() if in_session else None), stream=True)
    next(stream)
    client.abort_all()
    with pytest.raises(openai.APIError) as failure:
        list(stream)
    assert failure.value.code == "ROLLOUT_ABORTED"


def test_a_turn_that_a_pause_aborted_is_taken_again_after_the_resume(serve, stack, tiny_llama):
    server = stack.enter_context(in_process(FakeSglang(tiny_llama).listening()))
    client = serve(server)
    session = client.create_session()
    server.hold_at = 2
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(chat, agent_of(client, session, max_retries=2), max_tokens=6)
        eventually(lambda: any(server.running.copy().values()))
        client.pause("abort")
        eventually(lambda: not server.running)
        server.hold_at = None
        client.resume()
        assert (reply.result().choices[0].finish_reason, reply.result().usage.completion_tokens) == ("length", 6)
    assert len(server.bodies) == 2
    assert [sample.loss_mask.sum() for sample in session.samples()] == [6]
