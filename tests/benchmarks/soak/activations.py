"""The ledger of captured rollouts. Each is read once as it ends, and again after the last kill.

A rollout's rows are owed if its last chunk reached its caller, whatever was killed. One that its caller cancelled is
owed too, unless its router was killed, perhaps before it had spooled the record. Its read may then raise
NotFoundError, and is counted. No read may ever return wrong or short data.
"""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from rolltap.client import Capture, NotFoundError, RolltapError
from tests.benchmarks.soak.ledger import Answer
from tests.support import reference

HOOK, LAYERS = "resid_post", (0, 2)
_FIRST_WAIT, _LAST_WAIT = 20, 120  # seconds


def capture(**options):
    return Capture([HOOK], LAYERS, **options)


@dataclass
class Captured:
    answer: Answer
    router_killed: Callable[[], bool]  # since the rollout began
    real: bool  # whether the real worker sampled it
    seen: dict = field(default_factory=dict)  # the first read that succeeded, by layer

    @property
    def may_be_lost(self):
        return not (self.seen or self.answer.finish_reason) and self.router_killed()


class Activations:
    def __init__(self, ledger, store, model):
        self._ledger = ledger
        self._store = store
        self._model = model
        self._entries = []
        self._readers = ThreadPoolExecutor(8)  # callers do not wait for them, and so go on while telemetry is down

    def close(self):
        self._readers.shutdown(wait=False, cancel_futures=True)

    def enter(self, answer, *, real, router_killed=lambda: False):
        self._entries.append(entry := Captured(answer, router_killed, real))
        self._ledger.counts["captured rollouts"] += 1
        self._readers.submit(self._read_early, entry)

    def check(self):
        """Those that are owed go first. While they are waited for, the others have time to arrive too."""
        self._readers.shutdown(cancel_futures=True)
        entries, deadline = sorted(self._entries, key=lambda entry: entry.may_be_lost), time.monotonic() + _LAST_WAIT

        def read(entry):
            try:
                wait = 0 if entry.may_be_lost else max(0, deadline - time.monotonic())
                return self._read(entry.answer.request_id, wait)
            except RolltapError as failure:
                return failure

        with ThreadPoolExecutor(2) as pool:
            for entry, result in zip(entries, pool.map(read, entries), strict=True):
                if isinstance(result, NotFoundError) and entry.may_be_lost:
                    self._ledger.counts["cancelled captures lost with their router, whose reads raise"] += 1
                elif isinstance(result, RolltapError):
                    self._ledger.faults.append(f"rollout {entry.answer.request_id} cannot be read: {result}")
                else:
                    self._check_stored(entry, *result)
                if entry.real:
                    self._check_sampled(entry.answer)
        listed = [summary.request_id for summary in self._store.requests()]
        self._ledger.expect(len(listed) == len(set(listed)), "telemetry lists a request twice")

    def _read_early(self, entry):
        try:
            record, entry.seen = self._read(entry.answer.request_id, _FIRST_WAIT)
        except NotFoundError:
            return
        except Exception as failure:
            self._ledger.faults.append(f"the first read of {entry.answer.request_id} failed: {failure!r}")
            return
        self._ledger.counts["captured rollouts read during the run"] += 1
        self._ledger.counts["captured rollouts that lost their real worker"] += entry.real and _moved(record)

    def _read(self, request_id, wait):
        record = self._store.request(request_id, wait=wait)
        series = {layer: self._store.read(request_id, HOOK, layer, wait=wait) for layer in LAYERS}
        return record, series | {"top_logprobs": self._store.read(request_id, "top_logprobs", wait=wait)}

    def _check_stored(self, entry, record, series):
        answer, name = entry.answer, f"the stored rollout {entry.answer.request_id}"
        # One that was cancelled is recorded as far as the router got, which may be further than its caller did.
        given = slice(None if answer.finish_reason else len(answer.arrays["token_ids"]))
        stored = {"token_ids": record.token_ids, "logprobs": record.logprobs, "top_logprobs": series["top_logprobs"]}
        self._ledger.same(name, {k: v[given] for k, v in stored.items()}, {k: answer.arrays[k] for k in stored})
        self._ledger.expect(np.array_equal(record.prompt_token_ids, answer.prompt), f"{name} has another's prompt")
        solo = reference.solo(self._model, answer.prompt, record.token_ids)
        for read in filter(None, (entry.seen, series)):
            for layer in LAYERS:
                self._ledger.expect(_close(read[layer], solo.resid_post[layer]), f"{name} has wrong rows in {layer=}")
        self._ledger.counts["activation rows"] += sum(len(series[layer]) for layer in LAYERS)

    def _check_sampled(self, answer):
        arrays = answer.arrays
        expected = reference.solo(self._model, answer.prompt, arrays["token_ids"]).logprobs()
        try:
            reference.assert_logprobs(expected, **arrays)
        except AssertionError:
            self._ledger.faults.append(f"rollout {answer.request_id} has logprobs that its tokens do not")


def _moved(record):
    """A router that takes over from a dead one adds attempts too, the first with no worker's name."""
    return len(record.workers) > 1 and bool(record.workers[1])


def _close(rows, expected):
    return rows.shape == expected.shape and np.allclose(rows, expected, reference.TOLERANCE, reference.TOLERANCE)
