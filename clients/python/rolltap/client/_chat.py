"""A chat's replies."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from rolltap._wire.codec.reply_reader import Replies
from rolltap._wire.messages import assistant_dict
from rolltap.client._rollout import Rollout, collect


@dataclass(frozen=True, eq=False)
class Choice:
    """One of a chat's `n` replies. From `stream_chat`, it is a piece: both attributes hold only what is new."""

    message: dict[str, Any]
    """OpenAI-style: `role` and `content`, with `reasoning_content` and `tool_calls` if there are any."""
    rollout: Rollout
    """The tokens behind the message. Its `index` is the choice's, and its `text` has the markers too."""


@dataclass(frozen=True, eq=False)
class Reply:
    choices: list[Choice]

    @property
    def message(self) -> dict[str, Any]:
        """The first choice's message."""
        return self.choices[0].message

    @property
    def rollout(self) -> Rollout:
        """The first choice's rollout."""
        return self.choices[0].rollout


async def read_choices(call: Replies, *, stream: bool) -> AsyncGenerator[Choice, None]:
    async with aclosing(collect(call, stream=stream)) as pieces:
        async for rollout, delta in pieces:
            yield Choice(assistant_dict(delta), rollout)


async def read_reply(call: Replies) -> Reply:
    choices = [choice async for choice in read_choices(call, stream=False)]
    return Reply(sorted(choices, key=lambda choice: choice.rollout.index))
