"""Starts an engine, tries it, and puts it behind the `Backend` interface."""

import asyncio
import logging
import queue
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers

from rolltap._wire.channels import MIB
from rolltap._wire.hooks import Site
from rolltap._wire.sender import Sender
from rolltap.serving.process.startup import model_error
from rolltap.v1.worker_pb2 import Hook
from rolltap.worker.backend import Backend
from rolltap.worker.backends.engine.adapters import EngineAdapters, engine_layers, engine_targets
from rolltap.worker.backends.engine.array_files import ArrayFiles
from rolltap.worker.backends.engine.channel import Channel
from rolltap.worker.backends.engine.interface import StartEngine
from rolltap.worker.backends.engine.loop import EngineLoop, RunFailures
from rolltap.worker.backends.engine.messages import HookSettings, pack
from rolltap.worker.backends.engine.scheduler import EngineScheduler
from rolltap.worker.backends.engine.trial import Trial
from rolltap.worker.backends.engine.weights.store import EngineWeights
from rolltap.worker.backends.shared.backend import threaded_backend
from rolltap.worker.backends.shared.description import describe, read_tokenizer
from rolltap.worker.capture.options import capture_bytes
from rolltap.worker.capture.recorder import CaptureRecorder
from rolltap.worker.config import WorkerConfig

log = logging.getLogger(__name__)

# The most for the buffer of rows on a worker that cannot capture, where only probes use it.
_PROBE_BUFFER_BYTES = 32 * MIB


@asynccontextmanager
async def open_engine_backend(
    start_engine: StartEngine, config: WorkerConfig, sender: Sender | None, on_first_token: Callable[[float], None]
) -> AsyncIterator[Backend]:
    """With its first argument bound, this is an `OpenBackend`."""
    with ThreadPoolExecutor(1, "engine") as executor:
        on_thread, stack = partial(asyncio.get_running_loop().run_in_executor, executor), ExitStack()
        try:
            loop, weights, adapters = await on_thread(_start, stack, start_engine, config, sender)
            async with threaded_backend(loop, executor, weights, adapters, config, on_first_token) as backend:
                yield backend
        finally:
            await on_thread(stack.close)


def _start(
    stack: ExitStack, start_engine: StartEngine, config: WorkerConfig, sender: Sender | None
) -> tuple[EngineLoop, EngineWeights, EngineAdapters]:
    model_config, generation_config = _read_configs(config)
    folder = Path(stack.enter_context(TemporaryDirectory(prefix="rolltap-", ignore_cleanup_errors=True)))
    stack.callback((channel := Channel(folder)).close)
    failures: RunFailures = queue.SimpleQueue()
    layers = engine_layers(config, model_config)
    buffer_bytes = capture_bytes(config) if sender else min(capture_bytes(config), _PROBE_BUFFER_BYTES)
    settings = HookSettings(channel.address, 0 if config.no_hooks else buffer_bytes, engine_targets(layers))
    engine = start_engine(config, pack(settings), lambda run_id, cause: failures.put((run_id, cause)))
    stack.callback(engine.close)
    stack.callback(channel.drop_results)

    text, files = model_config.get_text_config(), ArrayFiles(folder)
    trial = Trial(engine, channel, files, failures, config.max_step_seconds)
    found = trial.run(text.vocab_size, text.num_hidden_layers)
    probe_hooks = _hooks(found.sites, found.greeting.width)
    description = describe(
        config,
        model_config,
        generation_config,
        engine.context_length,
        {hook.name: hook.layers for hook in probe_hooks if sender},
        found.experts_per_token,
        probe_hooks=probe_hooks,
        edit_hooks=_hooks(found.edit_sites, found.greeting.width),
    )
    description.dtype = str(engine.dtype).removeprefix("torch.")
    description.sleep_refusal = engine.sleep_refusal or ""
    log.info(
        "loaded %s into %s in %s: a context of %d tokens",
        *(config.model, config.backend, engine.dtype, engine.context_length),
    )
    scheduler = EngineScheduler(engine, channel, files, found.greeting, config.max_running)
    recorder = CaptureRecorder(config.name, sender, capture_bytes(config)) if sender else None
    tokenizer_check, token_table = read_tokenizer(config, description)
    if token_table:
        settings.token_table_file.write_text(pack(token_table))
    weights = EngineWeights(engine, config, model_config, folder, tokenizer_check)
    stack.callback(weights.close)
    adapters = EngineAdapters(engine, layers, folder, scheduler.send_stops)
    return EngineLoop(description, scheduler, recorder, engine, channel, failures), weights, adapters


def _hooks(sites: Iterable[Site], width: int) -> list[Hook]:
    layers: dict[str, list[int]] = defaultdict(list)
    for hook, layer in sites:
        layers[hook] += [] if layer is None else [layer]
    return [Hook(name=name, layers=own, width=width) for name, own in layers.items()]


def _read_configs(config: WorkerConfig) -> tuple[Any, Any]:
    """Returns the model's config, and its generation config or None."""
    transformers.logging.set_verbosity_error()
    try:
        found = transformers.AutoConfig.from_pretrained(config.model, trust_remote_code=config.trust_remote_code)
    except Exception as failure:
        raise model_error(config.model, failure) from None
    with suppress(OSError):
        return found, transformers.GenerationConfig.from_pretrained(config.model)
    return found, None
