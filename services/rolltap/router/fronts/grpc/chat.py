"""Serves ChatService: chat outside a session."""

from collections.abc import AsyncIterator

from rolltap._wire.codec.fields import Pieces
from rolltap._wire.codec.replies import chat_chunk_field
from rolltap.router.chat.conversation import read_conversation
from rolltap.router.fronts.grpc.messages import read_request, responses
from rolltap.router.served import ServedModels
from rolltap.serving.rpc.handlers import Context
from rolltap.v1.chat_pb2 import ChatRequest


class ChatFront:
    def __init__(self, models: ServedModels) -> None:
        self._models = models

    async def chat(self, message: ChatRequest, context: Context) -> AsyncIterator[Pieces]:
        model = self._models.resolve(message.model, exact=True)
        batches = await model.chat.reply(await read_request(message, context), read_conversation(message))
        return responses(batches, chat_chunk_field)
