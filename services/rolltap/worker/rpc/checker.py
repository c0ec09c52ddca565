"""Runs an update's WeightCheck on the backend, as an ordinary scoring submission."""

import asyncio

import numpy as np

from rolltap._wire.chunks import GOES_ON, Chunk, join_arrays
from rolltap._wire.errors import RolltapError, error
from rolltap._wire.tensors import to_tensor
from rolltap.serving.options.weight_check import ExpectedLogprobs
from rolltap.v1.worker_pb2 import Submission
from rolltap.worker.backend import Backend, Report

_KEY = 0


class Checker:
    """The owner of one check's rollout."""

    def __init__(self, backend: Backend, expected: ExpectedLogprobs, adapter: str) -> None:
        self._adapter = adapter
        self._backend = backend
        self._expected = expected
        self._chunks: list[Chunk] = []
        self._failure: RolltapError | None = None
        self._ended = asyncio.Event()

    async def run(self) -> None:
        """Raises WEIGHT_CHECK_FAILED unless the loaded weights give the expected logprobs."""
        token_ids = self._expected.token_ids
        submission = Submission(prompt_token_ids=to_tensor(token_ids[:1]), scored_token_ids=to_tensor(token_ids[1:]))
        submission.adapter = self._adapter
        submission.rollouts.add(key=_KEY)
        self._backend.submit(self, submission)
        try:
            await self._ended.wait()
        finally:
            self._backend.cancel(self, [_KEY])
            self._backend.release(self, _KEY)
        if self._failure:
            raise error("WEIGHT_CHECK_FAILED", f"the new weights could not score the check: {self._failure}")
        self._compare()

    def report(self, report: Report) -> None:
        self._chunks += report.chunks
        for failure in report.failures:
            self.fail(failure)
        if any(chunk.finish_reason != GOES_ON for chunk in report.chunks):
            self._ended.set()

    def fail(self, failure: RolltapError) -> None:
        self._failure = failure
        self._ended.set()

    def _compare(self) -> None:
        own, expected = join_arrays(self._chunks)["logprobs"], self._expected
        differences = np.abs(own.astype(np.float64) - expected.logprobs)
        if not differences.mean() <= expected.tolerance:  # so that NaN fails too
            worst = int(differences.argmax())
            raise error(
                "WEIGHT_CHECK_FAILED",
                f"the new weights failed the check: their logprobs are off by {differences.mean():.3g} on average, and "
                f"the tolerance is {expected.tolerance:.3g}. The worst is token_ids[{worst + 1}], with "
                f"{own[worst]:.4g} here and {expected.logprobs[worst]:.4g} in the check",
            )
