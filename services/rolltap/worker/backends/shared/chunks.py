"""Gathers sampled tokens into chunks, and groups chunks and failures into a report for each owner."""

import time
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence

import numpy as np

from rolltap._wire.chunks import ABORT, GOES_ON, Chunk
from rolltap._wire.errors import RolltapError
from rolltap._wire.output_arrays import READOUT_PREFIX, empty_arrays
from rolltap._wire.readouts import ENTROPY
from rolltap._wire.stamps import adapted_stamp
from rolltap._wire.tensors import Array
from rolltap.v1.generation_pb2 import FinishReason
from rolltap.worker.backend import Report
from rolltap.worker.backends.shared.sampling.sampler import Token
from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeRollout

# Rollouts that are not streamed send their unsent tokens after this many seconds.
_FLUSH_SECONDS = 1.0

_GATHER: Mapping[str, Callable[[Sequence[Token]], Array]] = {
    "token_ids": lambda tokens: np.array([t.id for t in tokens], np.int32),
    "logprobs": lambda tokens: np.array([t.logprob for t in tokens], np.float32),
    "top_token_ids": lambda tokens: np.array([t.top_ids for t in tokens]),
    "top_logprobs": lambda tokens: np.array([t.top_logprobs for t in tokens]),
    "chosen_logprobs": lambda tokens: np.array([t.chosen_logprobs for t in tokens]),
    "ranks": lambda tokens: np.array([t.rank for t in tokens], np.int32),
    "mask_sizes": lambda tokens: np.array([len(t.mask_ids) for t in tokens], np.int32),
    "mask_token_ids": lambda tokens: np.concatenate([t.mask_ids for t in tokens]),
    "mask_selected_logprobs": lambda tokens: np.concatenate([t.mask_logprobs[t.mask_ids == t.id] for t in tokens]),
    "mask_support_logprobs": lambda tokens: np.concatenate([t.mask_logprobs for t in tokens]),
    READOUT_PREFIX + ENTROPY: lambda tokens: np.array([t.entropy for t in tokens], np.float32),
}


class ChunkBuilder:
    def __init__(self, weight_version: str) -> None:
        self.weight_version = weight_version
        self._unsent: dict[DecodeRollout, list[tuple[Token, dict[str, Array]]]] = {}
        self._oldest = 0.0
        self._reports: defaultdict[Hashable, Report] = defaultdict(Report)

    def stamp(self, request: DecodeRequest) -> str:
        """The version of the weights that the request runs on."""
        return adapted_stamp(request.adapter.version, self.weight_version) if request.adapter else self.weight_version

    def add(self, rollout: DecodeRollout, token: Token, passes: dict[str, Array], finish_reason: FinishReason) -> None:
        """`passes` has the rows that go with the token, by array: its experts, indexer picks and probes' values."""
        if not self._unsent:
            self._oldest = time.monotonic()
        self._unsent.setdefault(rollout, []).append((token, passes))
        if finish_reason != GOES_ON or rollout.request.stream:
            self._flush(rollout, finish_reason)

    def share_prompt_rows(self, rollouts: Sequence[DecodeRollout], start: int, rows: Mapping[str, Array]) -> None:
        """Sends once the rows, from position `start`, that several rollouts of a prompt would each send."""
        request = rollouts[0].request
        end = len(request.prompt) - 1  # the last row goes with each rollout's first token
        if len(rollouts) > 1 and end > start:
            arrays = empty_arrays(request.arrays) | {name: array[: end - start] for name, array in rows.items()}
            chunk = Chunk(rollouts[0].key, arrays, GOES_ON, self.stamp(request), request.cached_tokens or 0)
            self._reports[request.owner].shared.append((chunk, [rollout.key for rollout in rollouts]))
            for rollout in rollouts:
                rollout.next_pass = end

    def fail(self, rollout: DecodeRollout, failure: RolltapError) -> None:
        if rollout in self._unsent:
            self._flush(rollout, GOES_ON)
        self._reports[rollout.request.owner].failures.setdefault(failure, []).append(rollout.key)

    def abort(self, rollout: DecodeRollout) -> None:
        if rollout in self._unsent:
            self._flush(rollout, ABORT)
        else:
            self._send(rollout, empty_arrays(rollout.request.arrays), ABORT)

    def flush(self) -> None:
        for rollout in list(self._unsent):
            self._flush(rollout, GOES_ON)

    def drop(self, rollout: DecodeRollout) -> None:
        self._unsent.pop(rollout, None)

    def take(self) -> dict[Hashable, Report]:
        if time.monotonic() - self._oldest >= _FLUSH_SECONDS:
            self.flush()
        reports = dict(self._reports)
        self._reports.clear()
        return reports

    def _flush(self, rollout: DecodeRollout, finish_reason: FinishReason) -> None:
        request = rollout.request
        tokens, passes = zip(*self._unsent.pop(rollout), strict=True)
        arrays = {
            name: _GATHER[name](tokens) if name in _GATHER else np.concatenate([rows[name] for rows in passes])
            for name in request.arrays
        }
        self._send(rollout, arrays, finish_reason)

    def _send(self, rollout: DecodeRollout, arrays: dict[str, Array], finish_reason: FinishReason) -> None:
        request = rollout.request
        chunk = Chunk(rollout.key, arrays, finish_reason, self.stamp(request), request.cached_tokens or 0)
        self._reports[request.owner].chunks.append(chunk)
