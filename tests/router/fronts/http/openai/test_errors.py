"""What an agent learns from a refusal, through OpenAI's SDK."""

import openai
import pytest

from rolltap.client import InvalidRequestError
from tests.router.sessions.script import user

FULL = "This model's maximum context length is 64 tokens"


def agent_of(client, session):
    return client.openai.with_options(base_url=f"{client.url}/sessions/{session.id}/v1")


def test_a_refusal_under_a_session_shows_its_cause(client):
    with pytest.raises(openai.BadRequestError, match="must be above 0") as caught:
        agent_of(client, client.create_session()).chat.completions.create(model="m", messages=[user("Hi")], top_p=2)
    assert (caught.value.code, caught.value.param) == ("INVALID_FIELD", "sampling.top_p")


@pytest.mark.parametrize("characters", [200, 100_000])  # the longer text is refused before it is tokenized
def test_a_full_context_has_the_code_and_the_words_that_agents_look_for(serve, canned, characters):
    client, text = serve(canned(context_length=64)), "é" * characters
    agent = agent_of(client, client.create_session())

    def complete(prompt):
        client.openai.post("/completions", body={"prompt": prompt}, cast_to=object)

    for call in (
        lambda: complete(text),
        lambda: complete([3] * 64),
        lambda: client.openai.chat.completions.create(model="m", messages=[user(text)]),
        lambda: agent.chat.completions.create(model="m", messages=[user(text)], stream=True),
        lambda: agent.responses.create(model="m", input=text),
    ):
        with pytest.raises(openai.BadRequestError, match=FULL) as caught:
            call()
        assert caught.value.code == "context_length_exceeded"


def test_an_agent_that_compacts_goes_on_in_its_session(serve, canned, worker):
    small = canned(context_length=64)
    small.script = worker.script
    session = serve(small).create_session()
    messages = [user("Hi")]
    with pytest.raises(InvalidRequestError, match=FULL) as caught:
        for _ in range(8):
            messages += [session.chat(messages).message, user("Go on, please")]
    assert caught.value.metadata["context_length"] == "64" and int(caught.value.metadata["tokens"]) >= 64
    session.chat([user("In short")])
    assert [sample.aborted for sample in session.samples()] == [False, False]


def test_the_sdk_does_not_repeat_a_turn_that_cannot_succeed(serve, worker):
    client, statuses = serve(worker, max_session_turns=1), []
    agent = agent_of(client, client.create_session()).with_options(max_retries=2)
    client.http.event_hooks["response"].append(lambda response: statuses.append(response.status_code))
    agent.chat.completions.create(model="m", messages=[user("Hi")])
    with pytest.raises(openai.ConflictError, match="--max-session-turns"):
        agent.chat.completions.create(model="m", messages=[user("Again")])
    assert statuses == [200, 409]
