"""A chat family that the test registers, in effect in chat, in a session and in check-template."""

import pytest
import typer

from rolltap._wire.chunks import Delta
from rolltap.cli.commands.check_template import check_template
from rolltap.client import InvalidRequestError
from rolltap.router.chat.families import registry
from rolltap.router.chat.families.default import DefaultFamily
from tests.router.sessions.script import TOKENIZER, TOOLS, user
from tests.support.models import spell
from tests.support.templates import template_path

# No token follows a reply here, so the default family finds no stop token.
SOURCE = "{# memo #}{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "
DIVIDER, END = "<|im_start|>", "<|im_end|>"  # special tokens, which the default family hides from its parser
END_ID = TOKENIZER.convert_tokens_to_ids(END)


class MemoParser:
    open_marker = ""

    def __init__(self):
        self.text = ""

    def feed(self, text):
        self.text += text
        return Delta()

    def finish(self):
        reasoning, divider, content = self.text.partition(DIVIDER)
        self.open_marker = "" if divider else DIVIDER
        return Delta(reasoning, content)


class MemoFamily:
    """Its replies are reasoning, a divider and content. Its head is the conversation's `topic`."""

    markers = shown_tokens = frozenset([DIVIDER])
    stop_token_ids = frozenset([END_ID])

    def __init__(self, template):
        self.template = template
        self.parser_names = {"reasoning": "memo"}

    @staticmethod
    def recognises(source):
        return "{# memo #}" in source

    def tool_refusal(self, variables):
        return "memos have no tool format"

    def head(self, conversation):
        return conversation.variables.get("topic", "").encode()

    def join(self, conversation, reply_index, last_token_id, open_marker):
        text = f"{open_marker} PS {conversation.messages[-1].content}"
        return text, self.template.tokens.encode(text)

    def parser(self, conversation, prompt_end):
        return MemoParser()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setattr(registry, "FAMILIES", (MemoFamily, *registry.FAMILIES))


@pytest.fixture
def template(tmp_path):
    (tmp_path / "memo.jinja").write_text(SOURCE)
    return tmp_path / "memo.jinja"


@pytest.fixture
def worker(canned):
    worker = canned()
    worker.says = f"Hm.{DIVIDER}Yes.{END}"
    worker.script = lambda *_: spell(TOKENIZER, worker.says)
    return worker


def test_chat_uses_the_familys_markers_parser_and_stop_tokens(connect, worker, template):
    client = connect(worker, chat_template=template)
    reply = client.chat([user(f"Is {DIVIDER} or {END} a token?")])
    assert (reply.message["reasoning_content"], reply.message["content"]) == ("Hm.", "Yes.")
    assert (reply.rollout.finish_reason, list(worker.submissions[0].sampling.stop_token_ids)) == ("stop", [END_ID])
    prompt = reply.rollout.prompt_token_ids.tolist()
    assert TOKENIZER.convert_tokens_to_ids(DIVIDER) in prompt
    assert END_ID not in prompt  # it is no marker, so it stays text
    with pytest.raises(InvalidRequestError, match="no tool format"):
        client.chat([user("Hi")], tools=TOOLS)


def test_a_session_uses_the_familys_join_and_head(connect, worker, template):
    session = connect(worker, chat_template=template).create_session()
    worker.says = f"Hm.{END}"
    messages = [user("One"), session.chat([user("One")]).message, user("Two")]

    def prompt(**options):
        return TOKENIZER.decode(session.chat(messages, **options).rollout.prompt_token_ids)

    assert prompt() == f"user: One\nassistant: Hm.{END}{DIVIDER} PS Two"
    assert prompt(chat_template_kwargs={"topic": "other"}) == "user: One\nassistant: \nuser: Two\nassistant: "


@pytest.mark.parametrize("flag", [{"reasoning_parser": "qwen3"}, {"tool_parser": "hermes"}])
def test_a_parser_flag_overrides_the_family(connect, worker, template, flag):
    reply = connect(worker, chat_template=template, **flag).chat([user("Hi")])
    assert (reply.message["content"], reply.rollout.finish_reason) == ("Hm.Yes.", "length")


def test_a_template_that_no_other_family_recognises_gets_the_default():
    assert type(registry.load_family(TOKENIZER, template_path("qwen3").read_text())) is DefaultFamily


def test_check_template_judges_the_familys_join(template, tmp_path, capsys):
    TOKENIZER.save_pretrained(tmp_path)
    with pytest.raises(typer.Exit):
        check_template(str(tmp_path), template)
    printed = " ".join(capsys.readouterr().out.split())
    assert f"reasoning parser memo end of turn {END} ({END_ID})" in printed
    assert "user follow-up FAILED a session would write ' PS Tell me more about that'" in printed
