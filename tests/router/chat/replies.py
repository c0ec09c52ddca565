"""Reads the replies of a chat."""


def parts(*messages):
    texts = ("".join(m.get(key, "") for m in messages).strip() for key in ("reasoning_content", "content"))
    return *texts, [call["function"] for message in messages for call in message.get("tool_calls", ())]


def added_text(client, first, second):
    """Returns what the second turn's prompt adds to the first turn's tokens."""
    before = [*first.rollout.prompt_token_ids, *first.rollout.token_ids]
    assert second.rollout.prompt_token_ids[: len(before)].tolist() == before
    return client.tokenizer.decode(second.rollout.prompt_token_ids[len(before) :])
