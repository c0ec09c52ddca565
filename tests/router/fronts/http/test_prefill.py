"""`continue_final_message` on OpenAI's routes and /tokenize."""

import pytest

from tests.router.fronts.http.wire import ask, bodies_of, choices_of, prompt_of, refusal_of
from tests.router.sessions.script import TOKENIZER, trained, user
from tests.support.templates import template_path

MESSAGES = [user("Hi"), {"role": "assistant", "content": "The sky is"}]
ON = {"messages": MESSAGES, "continue_final_message": True}
PROMPT = TOKENIZER.apply_chat_template(
    MESSAGES, chat_template=template_path("qwen3").read_text(), continue_final_message=True, return_dict=False
)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("fields", [{}, {"add_generation_prompt": False}])
def test_a_chat_goes_on_from_its_last_message(client, worker, stream, fields):
    worker.says = " blue.<|im_end|>"
    choices = choices_of(client, "chat", stream=stream, **ON, **fields)
    assert "".join(choice["delta" if stream else "message"]["content"] for choice in choices) == " blue."
    assert prompt_of(worker.submissions[0]) == PROMPT


def test_echo_puts_the_prefill_in_front(client, worker):
    worker.says = " blue.<|im_end|>"
    choices = choices_of(client, "chat", stream=True, echo=True, **ON)
    assert "".join(choice["delta"]["content"] for choice in choices) == "The sky is blue."


def test_a_response_goes_on_and_its_items_continue_the_session(client, worker):
    worker.says, session = " blue.<|im_end|>", client.create_session()
    [first] = bodies_of(ask(client, "responses", session, input=MESSAGES, continue_final_message=True))
    assert prompt_of(worker.submissions[0]) == PROMPT
    bodies_of(ask(client, "responses", session, input=[*MESSAGES, *first["output"], user("Again")]))
    assert [trained(sample) for sample in session.samples()] == [[worker.says] * 2]


def test_tokenize_gives_the_same_prompt(client):
    for fields in ({}, {"add_generation_prompt": False}):
        assert client.http.post("/tokenize", json=ON | fields).json()["tokens"] == PROMPT


def test_tokenize_has_the_routers_template_variables(serve, worker):
    client = serve(worker, chat_template_kwargs='{"enable_thinking": false}')
    bodies_of(ask(client, "chat"))
    tokens = client.http.post("/tokenize", json={"messages": [user("Hi")]}).json()["tokens"]
    assert tokens == prompt_of(worker.submissions[0])
    assert TOKENIZER.decode(tokens).endswith("</think>\n\n")


def test_contradictions_are_refused_by_name(client, worker):
    for path, body, field in [
        ("/v1/chat/completions", ON | {"add_generation_prompt": True}, "add_generation_prompt"),
        ("/v1/chat/completions", {"messages": MESSAGES, "add_generation_prompt": False}, "add_generation_prompt"),
        ("/v1/chat/completions", ON | {"messages": [user("Hi")]}, "continue_final_message"),
        ("/tokenize", ON | {"add_generation_prompt": True}, "add_generation_prompt"),
        ("/tokenize", {"prompt": "Hi", "continue_final_message": True}, "continue_final_message"),
    ]:
        assert refusal_of(client.http.post(path, json=body)).startswith(f"{field}: ")
    assert not worker.submissions
