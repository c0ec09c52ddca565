"""Loads the model and puts a decode loop together, from the worker's settings."""

import logging
from typing import Any

import torch

from rolltap._wire.channels import MIB
from rolltap._wire.sender import Sender
from rolltap.serving.process.startup import StartupError
from rolltap.tap._row_hooks import RowHooks
from rolltap.worker.backends.shared.description import describe
from rolltap.worker.backends.torch.capture import TorchCapture
from rolltap.worker.backends.torch.decode_loop import DecodeLoop
from rolltap.worker.backends.torch.model import load_model
from rolltap.worker.backends.torch.replay_rows import ReplayRows
from rolltap.worker.backends.torch.runners.cache_runner import CacheRunner
from rolltap.worker.backends.torch.runners.cpu_linear import prearrange_weights
from rolltap.worker.backends.torch.runners.packed import PackedRunner
from rolltap.worker.backends.torch.runners.trial import UnsupportedModelError, trial_run
from rolltap.worker.backends.torch.scheduler import Scheduler
from rolltap.worker.capture.options import capture_bytes
from rolltap.worker.capture.recorder import CaptureRecorder
from rolltap.worker.config import WorkerConfig

log = logging.getLogger(__name__)


def build_decode_loop(config: WorkerConfig, sender: Sender | None) -> DecodeLoop:
    if config.threads:
        torch.set_num_threads(config.threads)
    model = load_model(config.model, config.device, config.dtype, config.trust_remote_code)
    row_hooks = _find_hooks(model, config, captures=sender is not None)
    try:
        with trial_run():
            replay_rows = ReplayRows(model)
        runner = _choose_runner(model, replay_rows, config)
    except UnsupportedModelError as problem:
        raise StartupError(f"cannot serve {config.model!r}, which has {problem}: choose another --model") from None
    prearrange_weights(model)

    capture = None
    if row_hooks and sender:
        capture = TorchCapture(row_hooks.sites, CaptureRecorder(config.name, sender, capture_bytes(config)))

    description = describe(
        *(config, model.config, model.generation_config, runner.context_length),
        hooks=row_hooks.sites.available if row_hooks and sender else {},
        experts_per_token=replay_rows.experts_per_token,
        indexer_topk=replay_rows.indexer_topk,
        probe_hooks=row_hooks.probe_hooks if row_hooks else (),
        edit_hooks=row_hooks.edit_hooks if row_hooks else (),
    )
    description.dtype = str(model.dtype).removeprefix("torch.")
    log.info(
        "loaded %s on %s in %s: a context of %d tokens, and a KV cache of %.1f MiB",
        *(config.model, model.device, model.dtype, runner.context_length, runner.cache_bytes / MIB),
    )
    scheduler = Scheduler(runner.memory, config.max_running, config.max_step_tokens, capture_bytes(config))
    return DecodeLoop(model, description, scheduler, runner, capture, row_hooks)


def _find_hooks(model: Any, config: WorkerConfig, captures: bool) -> RowHooks | None:
    try:
        with trial_run():
            return RowHooks(model)
    except UnsupportedModelError as problem:
        if not captures:
            log.info("%s has %s, so it takes no probes or edits", config.model, str(problem))
            return None
        raise StartupError(
            f"cannot capture from {config.model!r}, which has {problem}: leave out --telemetry"
        ) from None


def _choose_runner(model: Any, replay_rows: ReplayRows, config: WorkerConfig) -> PackedRunner | CacheRunner:
    try:
        return PackedRunner(model, replay_rows, config.kv_cache_mb, config.max_running)
    except UnsupportedModelError as problem:
        log.info("%s has %s, so it runs one sequence at a time", config.model, str(problem))
    return CacheRunner(model, replay_rows, config.kv_cache_mb, config.max_running)
