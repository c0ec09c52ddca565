"""GenerationService."""

import time
from collections.abc import AsyncIterator
from contextlib import aclosing

import numpy as np

from rolltap._wire.channels import MAX_REPLY_BYTES
from rolltap._wire.chunks import in_messages
from rolltap._wire.errors import invalid
from rolltap._wire.tensors import Array
from rolltap.router.core import Core
from rolltap.router.request import Request
from rolltap.serving.frames import chunk_field
from rolltap.serving.rpc import Context
from rolltap.v1.generation_pb2 import GenerateRequest, GenerateResponse, Prompt


class GenerationFront:
    def __init__(self, core: Core) -> None:
        self._core = core

    async def generate(self, message: GenerateRequest, context: Context) -> AsyncIterator[bytes]:
        remaining = context.time_remaining()
        request = Request(
            n=message.n if message.HasField("n") else 1,
            sampling=message.sampling,
            outputs=message.outputs,
            capture=message.capture if message.HasField("capture") else None,
            stream=message.stream,
            engine_options=message.engine_options,
            deadline=None if remaining is None else time.monotonic() + remaining,
        )
        self._core.check(request, len(message.prompts))
        prompts = await self._core.tokenize([_content(prompt, index) for index, prompt in enumerate(message.prompts)])
        number = GenerateResponse.CHUNKS_FIELD_NUMBER
        async with aclosing(self._core.generate(request, prompts)) as batches:
            async for batch in batches:
                for chunks in in_messages(batch, MAX_REPLY_BYTES):
                    yield b"".join([piece for chunk in chunks for piece in chunk_field(number, chunk)])


def _content(prompt: Prompt, index: int) -> str | Array:
    if prompt.HasField("text"):
        return prompt.text
    if prompt.HasField("token_ids"):
        return np.array(prompt.token_ids.ids, np.int32)
    raise invalid(f"prompts[{index}]", "the prompt is empty: set text or token_ids")
