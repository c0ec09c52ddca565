"""Takes new weights for the transformers model, and gives its loaded ones to a peer."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

from rolltap._wire.codec.weight_data import Part
from rolltap.serving.model.same_model import TokenizerCheck
from rolltap.serving.process.tasks import run_to_end
from rolltap.v1.fleet_pb2 import WeightsSource
from rolltap.worker.backends.shared.tensor_names import TensorNames, Translating
from rolltap.worker.backends.shared.weight_streams import STREAM_FIELD, read_stream, write_stream
from rolltap.worker.backends.torch.weights.folder import stage_folder
from rolltap.worker.backends.torch.weights.staging import StagedWeights


class ModelWeights:
    """A `WeightStore`."""

    def __init__(self, model: Any, tokenizer_check: TokenizerCheck | None) -> None:
        self._model = model
        self._names = TensorNames(model, model.skipped_tensors)
        self._tokenizer_check = tokenizer_check

    async def stage(self, source: WeightsSource, parts: AsyncIterator[Part]) -> StagedWeights:
        if source.folder:
            return await run_to_end(asyncio.to_thread(stage_folder, self._model, source.folder, self._tokenizer_check))
        staging = StagedWeights(self._model, STREAM_FIELD, keep_buffers=source.keep_buffers)
        await read_stream(Translating(staging, staging.targets, self._names, STREAM_FIELD), parts)
        return staging

    def stream(self) -> AsyncIterator[Part]:
        """Each set of tied tensors goes under one of its names."""
        names = {tensor: name for name, tensor in self._model.state_dict(keep_vars=True).items()}
        return write_stream((name, tensor.detach().cpu()) for tensor, name in names.items())
