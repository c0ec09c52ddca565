"""Finds where a request attaches to its session's tree."""

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import UTC

from rolltap.router.chat.conversation import Conversation
from rolltap.router.chat.joins import head_inputs
from rolltap.router.chat.variables import check_variables
from rolltap.router.served import ServedModel
from rolltap.router.sessions.matching import History
from rolltap.router.sessions.tree import Head, Tree, TurnNode
from rolltap.v1.chat_pb2 import Message


@dataclass(frozen=True)
class Attachment:
    conversation: Conversation  # the caller's, with the session's clock among its variables
    history: History
    head_digest: bytes
    parent: TurnNode | None  # the turn that the request continues, or None if it starts a new root

    @property
    def new_messages(self) -> Sequence[Message]:
        """The messages that follow the parent's reply."""
        return self.conversation.messages[self.parent.exchange.stored.message_count + 1 if self.parent else 0 :]


async def attach(model: ServedModel, tree: Tree, conversation: Conversation) -> Attachment:
    conversation = model.chat.with_defaults(conversation)
    inputs = head_inputs(conversation)
    # A template that writes the date must write the same date in every turn, or no later turn would match.
    began = tree.stored.create_time.ToDatetime(UTC)
    conversation = replace(conversation, variables={"strftime_now": began.strftime, **conversation.variables})
    history = History(conversation, tree)
    if tree.last_head.inputs != inputs:
        check_variables(model.template, conversation)  # first, since rendering would blame a bad variable on messages
        tree.last_head = Head(inputs, await asyncio.to_thread(model.family.head, conversation))
    head_digest = tree.last_head.digest
    return Attachment(conversation, history, head_digest, history.find(tree, head_digest))
