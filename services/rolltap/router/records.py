"""Tells the telemetry service what each captured rollout was, and which rows it should have."""

import asyncio

import numpy as np

from rolltap._wire.chunks import ABORT, ARRAYS, Axis, Chunk, join_arrays, weight_spans
from rolltap._wire.sender import Rows, Sender
from rolltap._wire.tensors import to_tensor
from rolltap.router.engines.base import Job, Receiver
from rolltap.serving.validation import captured_layers
from rolltap.v1.telemetry_pb2 import RequestRecord, Series, SharedRows, WeightSpan
from rolltap.v1.worker_pb2 import ModelInfo

# Arrays that are stored as series, under their own names.
_SERIES = ("top_token_ids", "top_logprobs", "routed_experts", "indexer_topk")


class Recorder:
    def __init__(self, sender: Sender, model: ModelInfo) -> None:
        self._sender = sender
        self._model = model

    async def wait_for_room(self) -> None:
        while self._sender.full:
            await asyncio.sleep(0.05)

    def begin(self, job: Job, rollout: Receiver, worker: str) -> "Recording":
        lineage, length = job.prompt.lineage, len(job.prompt.token_ids)
        record = RequestRecord(
            request_id=rollout.request_id,
            model=self._model.name,
            request_time=job.request_time,
            prompt_length=length,
            sampling=job.request.sampling,
            sample_index=rollout.sample_index,
            workers=[worker],
            session_id=lineage.session_id,
            turn=lineage.turn,
        )
        if capture := job.request.capture:
            shared = list(lineage.stored_rows)
            if rollout is not (first := job.rollouts[0]):  # the worker stores the prompt's rows under this one alone
                shared.append(SharedRows(request_id=first.request_id, start=lineage.capture_start, end=length))
            layers = captured_layers(capture, self._model)
            record.series.extend(Series(hook=hook, layers=layers, shared=shared) for hook in sorted(set(capture.hooks)))
        return Recording(self._sender, record)


class Recording:
    """Keeps one rollout's chunks until it ends."""

    def __init__(self, sender: Sender, record: RequestRecord) -> None:
        self._sender = sender
        self._record = record
        self._chunks: list[Chunk] = []

    def add(self, chunk: Chunk) -> None:
        self._chunks.append(chunk.copy())

    def send(self) -> None:
        """A rollout that was cut short is recorded as far as it got."""
        record, arrays = self._record, join_arrays(self._chunks)
        if not len(arrays.get("token_ids", ())):
            return
        token_ids = np.concatenate([arrays["prompt_token_ids"], arrays["token_ids"]])
        record.token_ids.CopyFrom(to_tensor(token_ids))
        record.logprobs.CopyFrom(to_tensor(arrays["logprobs"]))
        record.finish_reason = self._chunks[-1].finish_reason or ABORT
        record.weight_versions.extend(WeightSpan(**span._asdict()) for span in weight_spans(self._chunks))
        for series in record.series:
            series.end = len(token_ids) - 1
        # Candidates belong to the output tokens, and replay rows to the passes, so each ends where its axis does.
        ends = {Axis.OUTPUT: len(token_ids), Axis.PASS: len(token_ids) - 1}
        for name in _SERIES:
            if name in arrays:
                end = ends[ARRAYS[name].axis]
                start = end - len(arrays[name])
                record.series.append(Series(hook=name, start=start, end=end))
                rows = Rows(
                    record.model, record.request_id, 0, record.request_time, start, {(name, None): [arrays[name]]}
                )
                self._sender.send_rows(rows)
        self._sender.send_record(record)
