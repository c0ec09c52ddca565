"""`continue_final_message`: the prompt, the parser's state and a session's samples."""

import pytest

from rolltap._wire.chunks import Delta
from rolltap._wire.messages import to_messages
from rolltap.client import ConflictError, InvalidRequestError
from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.families.registry import load_family
from rolltap.router.chat.joins import NO_TOKEN
from rolltap.router.chat.prefill import ContinuationParser
from rolltap.router.parsing import ReplyParser
from tests.router.chat.replies import added_text, parts
from tests.router.family_replies import ADD, ARGUMENTS, REPLIES, trl
from tests.router.parsing.replies import chunkings, plain
from tests.router.sessions.script import continues, user
from tests.support.models import spell
from tests.support.templates import marked_tokenizer, template_names

HI = [user("Hi")]
ON = {"continue_final_message": True}
CALL = f'<tool_call>\n{{"name": "add", "arguments": {ARGUMENTS}}}\n</tool_call>'


def assistant(content="", **more):
    return {"role": "assistant", "content": content, **more}


def trained(client, sample):
    return client.tokenizer.decode(sample.token_ids[sample.loss_mask == 1])


def test_every_template_gives_the_prompt_of_transformers_and_parses_on_from_there():
    served = {"content": set(), "reasoning_content": set()}
    for name in template_names():
        tokenizer = marked_tokenizer(trl(name))
        family = load_family(tokenizer)
        for field, last in (
            ("content", assistant("The sky is ", reasoning_content="Look up.")),
            ("reasoning_content", assistant(reasoning_content="The sky is")),
        ):
            messages = [*HI, assistant("Hello"), user("More"), last]
            conversation = Conversation(to_messages(messages), continues=True)
            try:
                wanted = tokenizer.apply_chat_template(messages, continue_final_message=field, tokenize=False)
            except Exception:  # the template takes no text, or leaves this field out
                with pytest.raises(InvalidRequestError):
                    family.template.render(conversation)
                continue
            assert family.template.render(conversation) == wanted, name
            join = family.join(conversation, 1, NO_TOKEN, "")[0]
            assert "More" in join and wanted.endswith(join), name

            parser = ContinuationParser(lambda: family.parser(conversation, wanted), last[field])  # noqa: B023
            assert parser.in_reasoning is (field == "reasoning_content"), name
            assert getattr(Delta.join([parser.feed(" blue"), parser.finish()]), field) == " blue", name
            served[field].add(name)
    assert len(served["content"]) >= 0.95 * len(template_names())
    assert served["reasoning_content"] >= {"qwen3", "gptoss", "glm5", "mistral_medium_3_5", "nemotron_3_nano"}


@pytest.mark.parametrize(
    ("prefill", "output", "wanted"),
    [
        ("a \n", " b", ("", " b", [])),
        ("a <tool", "s> b", ("", "s> b", [])),
        ("a <tool", "", ("", "", [])),
        ("<thi", "s", ("", "s", [])),
        ("<thi", "nk>a</think>b", ("a", "b", [])),
        ("<think>a ", "b</think>c", ("b", "c", [])),
        ("<think>a\n</thi", "nk>\n\nb", ("", "b", [])),
        ("<think>a</think>b", "</think>c", ("", "</think>c", [])),
        ("a\n" + CALL[:25], CALL[25:] + "\nb", ("", "\nb", [("add", ARGUMENTS)])),
        (CALL[:25], CALL[25:40], ("", CALL[25:40], [])),
        ("<tool_call>\n", "No" + CALL, ("", "No", [("add", ARGUMENTS)])),
    ],
)
def test_the_deltas_have_none_of_the_prefill_however_the_reply_is_cut(prefill, output, wanted):
    for chunks in chunkings(output):
        parser = ContinuationParser(lambda: ReplyParser("qwen3", "hermes", tools=[ADD]), prefill)
        assert plain(Delta.join([*map(parser.feed, chunks), parser.finish()])) == wanted, chunks


@pytest.mark.parametrize("family", REPLIES)
def test_a_session_gives_a_prefill_no_loss_and_goes_on_from_the_whole_message(serve, family):
    case = REPLIES[family]
    client, options = serve(case.source), {"chat_template_kwargs": case.variables}
    client.says = " blue." + client.tokenizer.eos_token
    session, history, replies = client.create_session(), list(HI), []
    for _ in range(2):
        replies.append(session.chat([*history, assistant("The sky is")], **ON, **options))
        assert replies[-1].message == assistant(" blue.")
        assert client.tokenizer.decode(replies[-1].rollout.prompt_token_ids).endswith("The sky is")
        history += [assistant("The sky is blue."), user("Again")]
    assert added_text(client, *replies).count("The sky is") == 1
    [sample] = session.samples()
    assert trained(client, sample) == client.says * 2


@pytest.mark.parametrize("family", ["gpt-oss", "Mistral", "GLM-4.7", "DeepSeek V4.1", "MiniMax-M2", "Kimi K2"])
def test_prefilled_reasoning_goes_on_to_a_call(serve, family):
    case = REPLIES[family]
    client, options = serve(case.source), {"tools": [ADD], "chat_template_kwargs": case.variables}
    client.says, begun = case.output.partition("Use")[2] + case.end, [*HI, assistant(reasoning_content="Use")]
    pieces = [piece.message for piece in client.stream_chat(begun, **ON, **options)]
    assert parts(*pieces) == ("add.", "", [{"name": "add", "arguments": ARGUMENTS}])

    session = client.create_session()
    first = session.chat(begun, **ON, **options)
    whole = first.message | {"reasoning_content": "Use" + first.message["reasoning_content"]}
    result = {"role": "tool", "content": "4", "tool_call_id": whole["tool_calls"][0]["id"]}
    assert added_text(client, first, session.chat([*HI, whole, result], **options)) == case.join


def test_a_call_that_the_prefill_began_is_matched_with_or_without_that_text(serve):
    client = serve(trl("qwen3"))
    client.says, session = CALL[25:] + "<|im_end|>", client.create_session()
    first = session.chat([*HI, assistant("On it.\n" + CALL[:25])], tools=[ADD], **ON)
    assert parts(first.message) == ("", "", [{"name": "add", "arguments": ARGUMENTS}])
    for content, matches in (("On it.\n" + CALL[:25], True), ("On it.", True), ("", False)):
        history = [*HI, first.message | {"content": content}, {"role": "tool", "content": "4"}]
        assert continues(session.chat(history, tools=[ADD]), first) is matches
        assert session.turns()[-1].parent_request_id == (first.rollout.request_id if matches else None)


def test_strict_matching_wants_the_whole_message_also_if_it_is_the_first(serve):
    client = serve(trl("qwen2_5"))
    client.says = " blue.<|im_end|>"
    for before in ([], HI):
        session = client.create_session(strict_matching=True)
        first = session.chat([*before, assistant("It is")], **ON)
        assert continues(session.chat([*before, assistant("It is blue."), *HI]), first)
        with pytest.raises(ConflictError, match="altered"):
            session.chat([*before, assistant("It is blue. "), *HI])


def test_a_prefill_that_repeats_a_reply_is_a_branch(serve):
    client = serve(trl("qwen2_5"))
    client.says, session = "Yes<|im_end|>", client.create_session()
    first = session.chat(HI, idempotency_key="a")
    second = session.chat([*HI, first.message], idempotency_key="b", **ON)
    assert second.rollout.prompt_token_ids.tolist() == [
        *first.rollout.prompt_token_ids,
        *spell(client.tokenizer, "Yes"),
    ]
    assert [trained(client, sample) for sample in session.samples()] == [client.says] * 2
    assert session.chat([*HI, first.message], idempotency_key="b", **ON).message == second.message
    with pytest.raises(InvalidRequestError, match="another request"):
        session.chat([*HI, first.message], idempotency_key="b")


def test_reasoning_that_is_still_open_spares_stop_strings_and_is_closed_by_the_join(serve):
    client, begun = serve(trl("qwen3")), [*HI, assistant(reasoning_content="Hm")]
    client.says = " Q: a</think>b Q: c<|im_end|>"
    assert parts(client.chat(begun, stop="Q:", stop_in_reasoning=False, **ON).message) == ("Q: a", "b", [])
    session = client.create_session()
    first = session.chat(begun, stop=" a", **ON)
    second = session.chat([*HI, assistant(reasoning_content="Hm Q:"), user("Go on")])
    assert added_text(client, first, second).startswith("</think><|im_end|>")


@pytest.mark.parametrize(
    ("template", "last", "field"),
    [
        ("qwen3", user("The sky is"), "continue_final_message"),
        ("qwen3", assistant(tool_calls=[{"function": {"name": "add", "arguments": ""}}]), "continue_final_message"),
        ("qwen2_5", assistant(reasoning_content="Hm"), "messages[1].reasoning_content"),
        ("mistral_medium_3_5", assistant("[THINK]Hm"), "messages[1].content"),
    ],
)
def test_what_cannot_be_continued_is_refused_by_name(serve, template, last, field):
    client = serve(trl(template))
    for caller in (client, client.create_session()):
        with pytest.raises(InvalidRequestError) as refusal:
            caller.chat([*HI, last], **ON)
        assert refusal.value.field == field


@pytest.mark.parametrize(("text", "options"), [("<tool_call>", {"regex": "a"}), ("So", {"tool_choice": "required"})])
def test_a_prefill_that_would_escape_the_constraint_is_refused(serve, text, options):
    with pytest.raises(InvalidRequestError) as refusal:
        serve(trl("qwen3")).chat([*HI, assistant(text)], tools=[ADD], **ON, **options)
    assert refusal.value.field == "continue_final_message"
