"""What the tests of Anthropic's routes share."""

from tests.router.fronts.http.wire import prompt_of
from tests.support.models import spell, tiny_tokenizer
from tests.support.templates import template_path

TOKENIZER = tiny_tokenizer()
CONTEXT = 4096
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}, "unit": {"type": "string"}}}
ADD = {"name": "add", "description": "Adds.", "input_schema": SCHEMA}
ADD_FUNCTION = {"type": "function", "function": {"name": "add", "description": "Adds.", "parameters": SCHEMA}}
HI = [{"role": "user", "content": "Hi"}]
CALL = '<tool_call>\n{"name": "add", "arguments": {"a":2,"unit":"kg"}}\n</tool_call>'
EVERYTHING = f"<think>\nAdd é.\n</think>\n\nOn it.\n{CALL}\n{CALL}<|im_end|>"
ONE_CALL = f"<think>\nUse add.\n</think>\n\n{CALL}<|im_end|>"


def ask(agent, stream=False, **fields):
    """The message as the SDK returns it, or as it builds it from the stream."""
    fields = {"model": "m", "max_tokens": 1000, "messages": HI, **fields}
    if not stream:
        return agent.messages.create(**fields)
    with agent.messages.stream(**fields) as events:
        return events.get_final_message()


def results(reply, **fields):
    """The user's message that answers each call of a reply."""
    ids = [block.id for block in reply.content if block.type == "tool_use"]
    blocks = [{"type": "tool_result", "tool_use_id": each, "content": "4", **fields} for each in ids]
    return {"role": "user", "content": blocks}


def last_prompt(worker):
    return TOKENIZER.decode(prompt_of(worker.submissions[-1]))


def rendered(messages, template="qwen3", **options):
    """The prompt that transformers makes."""
    source = template_path(template).read_text()
    return TOKENIZER.apply_chat_template(
        messages, chat_template=source, add_generation_prompt=True, tokenize=False, **options
    )


def tokens(text):
    return spell(TOKENIZER, text)
