"""Opens the torch backend."""

import asyncio
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial

from rolltap._wire.sender import Sender
from rolltap.worker.backend import Backend
from rolltap.worker.backends.shared.backend import threaded_backend
from rolltap.worker.backends.shared.description import read_tokenizer
from rolltap.worker.backends.torch.build import build_decode_loop
from rolltap.worker.backends.torch.weights.store import ModelWeights
from rolltap.worker.config import WorkerConfig


@asynccontextmanager
async def open_backend(
    config: WorkerConfig, sender: Sender | None, on_first_token: Callable[[float], None]
) -> AsyncIterator[Backend]:
    # The model loads on the thread that will run it, because each thread that uses torch gets its own thread pool.
    with ThreadPoolExecutor(1, "decode") as executor:
        on_thread = partial(asyncio.get_running_loop().run_in_executor, executor)
        loop = await on_thread(build_decode_loop, config, sender)
        tokenizer_check, loop.token_table = await on_thread(read_tokenizer, config, loop.description)
        weights = ModelWeights(loop.model, tokenizer_check)
        async with threaded_backend(loop, executor, weights, loop.adapter_host, config, on_first_token) as backend:
            yield backend
