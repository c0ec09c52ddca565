"""Keeps the weights that an engine serves as files, for going back after an update and for a peer."""

import asyncio
import logging
from collections.abc import AsyncIterator
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers.utils.hub import cached_file

from rolltap._wire.codec.weight_data import Part
from rolltap._wire.errors import RolltapError, error, invalid, unsupported
from rolltap.serving.model.checkpoints import FOLDER_FIELD, INDEX_FILE, SINGLE_FILE, reading
from rolltap.serving.model.same_model import TokenizerCheck
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.worker.backends.engine.interface import Engine
from rolltap.worker.backends.engine.weights.files import Checkpoint, Spool
from rolltap.worker.backends.engine.weights.layout import Layout
from rolltap.worker.backends.engine.weights.staging import SpooledWeights
from rolltap.worker.backends.shared.tensor_names import Translating
from rolltap.worker.backends.shared.weight_streams import STREAM_FIELD, read_stream, write_stream
from rolltap.worker.backends.shared.weights import NewWeights, check_folder
from rolltap.worker.config import WorkerConfig

log = logging.getLogger(__name__)


class _Version:
    """One set of weights. Without a spool, they are the model's own files, which the worker does not own."""

    def __init__(self, checkpoint: Checkpoint, spool: Spool | None = None) -> None:
        self.checkpoint, self.spool = checkpoint, spool

    def close(self) -> None:
        self.checkpoint.close()
        if self.spool:
            self.spool.delete()


class EngineWeights:
    """A `WeightStore`. Its folder holds the served weights after the first update, and during an update the new too."""

    def __init__(
        self, engine: Engine, config: WorkerConfig, model_config: Any, folder: Path, tokenizer: TokenizerCheck | None
    ) -> None:
        self._engine, self._config, self._model_config = engine, config, model_config
        self._folder, self._tokenizer = folder, tokenizer
        self._served: _Version | None = None
        try:
            self._served = _Version(Checkpoint(_model_folder(config)))
        except (OSError, RolltapError) as failure:
            log.warning("the model's safetensors files cannot be read (%s), so updates will be refused", failure)
        if self._served and (absent := self._layout.absent):  # an engine may serve them uninitialized
            self.close()
            raise StartupError(f"{config.model!r} has no weights for {absent[0]}: give --model a whole checkpoint")

    async def stage(self, source: WeightsSource, parts: AsyncIterator[Part]) -> NewWeights:
        if refusal := self._engine.update_refusal:
            raise unsupported("part.source", refusal)
        served = self._known().checkpoint
        spool = Spool(self._folder)
        try:
            field = FOLDER_FIELD if source.folder else STREAM_FIELD
            layout, dtype = self._layout, self._engine.dtype
            spooled = SpooledWeights(layout, served, dtype, spool, field, keep_buffers=source.keep_buffers)
            staging = Translating(spooled, layout.sources, layout.names, field)
            if source.folder:
                await run_to_end(asyncio.to_thread(self._read_folder, source.folder, staging))
            else:
                await read_stream(staging, parts)
            return _Swap(self, _Version(await run_to_end(asyncio.to_thread(Checkpoint, spool.folder)), spool))
        except BaseException:
            await run_to_end(asyncio.to_thread(spool.delete))
            raise

    def stream(self) -> AsyncIterator[Part]:
        return write_stream(self._layout.used_tensors(self._known().checkpoint))

    def load(self, new: _Version) -> _Version:
        """Has the engine load `new`, and returns the version that it replaces. After a refusal, that one is loaded."""
        old = self._known()
        try:
            self._load(new)
        except Exception as failure:
            log.exception("the engine could not load the weights")
            try:
                self._load(old)
            except Exception as second:
                raise RuntimeError("the engine holds part of an update, and cannot load its old weights") from second
            raise error(
                "INTERNAL", f"the engine could not load the weights, and keeps its old ones: {failure}"
            ) from None
        self._served = new
        return old

    def close(self) -> None:
        if self._served:
            self._served.close()

    @cached_property
    def _layout(self) -> Layout:
        return Layout(self._known().checkpoint.headers, self._model_config, self._config.trust_remote_code)

    def _known(self) -> _Version:
        if self._served is None:
            raise unsupported("part.source", "the worker cannot check weights, as its --model has no safetensors files")
        return self._served

    def _read_folder(self, folder: str, staging: Translating) -> None:
        with reading(folder):
            check_folder(folder, self._model_config, self._tokenizer)
            checkpoint = Checkpoint(Path(folder))
            try:
                for name, header in checkpoint.headers.items():
                    staging.check(name, header.shape)
                for name, value in checkpoint.tensors():
                    staging.add(name, value)
                checkpoint.check_unchanged()
            finally:
                checkpoint.close()
        staging.check_whole()

    def _load(self, version: _Version) -> None:
        if version.spool is None:  # the model's folder may hold other files by now
            spool = Spool(self._folder)
            try:
                for name, value in version.checkpoint.tensors():
                    spool.add(name, value)
                spool.finish()
            except BaseException:
                spool.delete()
                raise
            version.spool = spool
        self._engine.load_weights(version.spool.folder)


class _Swap:
    """The `NewWeights` of an update. It holds whichever version the engine does not."""

    def __init__(self, store: EngineWeights, other: _Version) -> None:
        self._store, self._other = store, other

    def swap_in(self, *, keep_old: bool) -> None:
        self._other = self._store.load(self._other)

    def close(self) -> None:
        self._other.close()


def _model_folder(config: WorkerConfig) -> Path:
    """The folder that the engine loaded, which for a Hugging Face name is in the cache."""
    for name in (SINGLE_FILE, INDEX_FILE):
        if file := cached_file(
            config.model,
            name,
            cache_dir=config.backend_options.get("download_dir"),
            local_files_only=True,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        ):
            return Path(file).parent
    raise invalid(FOLDER_FIELD, f"{config.model!r} has none")
