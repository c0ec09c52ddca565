"""Words for the scripted model and its agent."""

from tests.support.models import tiny_tokenizer

TOKENIZER = tiny_tokenizer()
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object"}}}]
CALL = '<think>Hm.</think><tool_call>\n{"name": "f", "arguments": {"b": 1.0, "a": "é"}}\n</tool_call><|im_end|>'


def user(text):
    return {"role": "user", "content": text}


def trained(sample):
    """The text of each run of tokens that has loss."""
    return [TOKENIZER.decode(sample.token_ids[t.start : t.end]) for t in sample.turns if sample.loss_mask[t.start]]


def converse(session, count, **options):
    """Takes `count` turns. Returns the history and the replies."""
    messages, replies = [], []
    for turn in range(count):
        messages.append(user(f"Question {turn}"))
        replies.append(session.chat(messages, **options))
        messages.append(replies[-1].message)
    return messages, replies


def continues(reply, earlier):
    before = [*earlier.rollout.prompt_token_ids, *earlier.rollout.token_ids]
    return reply.rollout.prompt_token_ids[: len(before)].tolist() == before
