"""Scheduling, caching, endings and faults, with the decode loop stepped by hand."""

import math
import time
from types import SimpleNamespace

import pytest
import torch

from rolltap._wire import gather
from rolltap._wire.chunks import ABORT, GOES_ON, LENGTH
from rolltap.v1.fleet_pb2 import PAUSE_MODE_KEEP
from rolltap.worker.backends.shared import chunks as outputs
from rolltap.worker.backends.shared import rollout_loop
from rolltap.worker.capture import recorder
from tests.worker.harness import prompt, submission


@pytest.fixture
def clock(monkeypatch):
    """The decode loop's time, which moves only when a test moves it."""
    clock = SimpleNamespace(now=time.monotonic())
    for module in (gather, recorder, rollout_loop, outputs):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize("length", [5, 32, 37])
@pytest.mark.parametrize("max_running", [2, 16])
def test_samples_share_one_prefill(make_bench, length, max_running):
    bench = make_bench(max_running=max_running)
    request = bench.submit(submission(prompt(length), n=7, layers=[0], max_tokens=4))
    bench.finish()
    assert sum(bench.step_tokens) == length + 7 * 3
    assert max(bench.step_tokens[1:]) == min(7, max_running)
    bench.check(request)


def test_the_next_turn_reuses_the_prompt_and_the_output(make_bench):
    bench = make_bench()
    (first,) = bench.run(submission(prompt(20), max_tokens=25))
    assert first.chunks[-1].cached_tokens == 0
    request = bench.submit(submission(prompt(20) + first.tokens + prompt(6), k=8, max_tokens=1))
    bench.finish()
    assert bench.of(request)[0].chunks[-1].cached_tokens == 44
    assert bench.step_tokens[-1] == 7
    bench.check(request)


def test_a_captured_request_takes_nothing_from_the_cache(make_bench):
    bench = make_bench()
    for _ in range(2):
        request = bench.submit(submission(prompt(70), layers=[], max_tokens=3))
        bench.finish()
        assert bench.of(request)[0].chunks[-1].cached_tokens == 0
        bench.check(request)


def test_the_least_recently_used_prefix_is_evicted(make_bench):
    bench = make_bench(pages=5)

    def cached(seed):
        return bench.run(submission(prompt(32, seed), max_tokens=1))[0].chunks[-1].cached_tokens

    assert [cached(seed) for seed in (1, 2, 1, 3, 4, 4, 2)] == [0, 0, 16, 0, 0, 16, 0]


def test_requests_wait_for_the_cache_and_the_newest_is_preempted(make_bench):
    bench = make_bench(pages=6)
    requests = [bench.submit(submission(prompt(20, seed), layers=[2], k=2)) for seed in range(3)]
    running = []
    while not bench.engine.idle:
        bench.step()
        running.append([requests.index(sequence.request) for sequence in bench.scheduler.running])
    assert running[2] == [0, 1]
    assert running[40] == [0]
    assert bench.engine.description.model.context_length == 96
    for request in requests:
        assert (len(bench.of(request)[0].tokens), bench.of(request)[0].finish_reason) == (76, LENGTH)
        bench.check(request)


def test_samples_of_a_prompt_that_fills_the_cache(make_bench):
    bench = make_bench(pages=3)
    request = bench.submit(submission(prompt(43), n=3, layers=[1]))
    bench.finish()
    bench.check(request)


def test_streamed_rollouts_report_each_step_and_others_each_second(make_bench, clock):
    bench = make_bench(weight_version="v7")
    streamed, quiet = (bench.submit(submission(prompt(4), max_tokens=6, stream=stream)) for stream in (True, False))
    for _ in range(3):
        bench.step()
    clock.now += 1.5
    bench.finish()
    assert [chunk.token_count for chunk in bench.of(streamed)[0].chunks] == [1] * 6
    chunks = bench.of(quiet)[0].chunks
    assert [(c.token_count, c.finish_reason, c.weight_version) for c in chunks] == [
        (4, GOES_ON, "v7"),
        (2, LENGTH, "v7"),
    ]


@pytest.mark.parametrize("steps", [0, 1, 5], ids=["waiting", "in prefill", "decoding"])
@pytest.mark.parametrize("ending", ["cancel", "deadline"])
def test_a_slot_is_free_by_the_next_step(make_bench, clock, ending, steps):
    bench = make_bench(max_running=1, max_step_tokens=8)
    first = bench.submit(submission(prompt(20), timeout=1000))
    second = bench.submit(submission(prompt(3), max_tokens=1, timeout=5000))
    for _ in range(steps):
        bench.step()
    if ending == "cancel":
        bench.engine.cancel(first.rollouts)
    else:
        clock.now += 2000
    bench.step()
    bench.check(second)
    assert bench.engine.idle
    assert bench.scheduler.memory.available == bench.scheduler.memory.page_count
    (result,) = bench.of(first)
    if ending == "cancel":
        assert (result.chunks, result.failure) == ([], None)
    else:
        assert (len(result.tokens), result.failure.reason) == (max(steps - 2, 0), "DEADLINE_EXCEEDED")


def test_prompt_rows_keep_the_first_id_when_that_rollout_is_cancelled(make_bench):
    bench = make_bench(max_step_tokens=8)
    request = bench.submit(submission(prompt(20), n=2, layers=[], max_tokens=3))
    bench.step()
    bench.engine.cancel(request.rollouts[:1])
    bench.finish()
    bench.check(request, request.rollouts[1:])


@pytest.mark.parametrize("settings", [{}, {"max_running": 1}, {"pages": 3}], ids=["roomy", "one slot", "tiny cache"])
def test_only_capture_waits_for_a_full_sender(make_bench, settings):
    bench = make_bench(**settings)
    capturing = bench.submit(submission(prompt(20), layers=[], max_tokens=10, stream=True))
    bench.step()
    bench.step()
    bench.sink.full = True
    plain = bench.submit(submission(prompt(30), max_tokens=15))
    for _ in range(16):
        bench.step()
    bench.check(plain)
    assert len(bench.of(capturing)[0].tokens) == 2
    bench.sink.full = False
    bench.finish()
    bench.check(capturing)


def test_rows_gather_until_they_are_large_or_old(make_bench, clock):
    bench = make_bench(max_step_tokens=1024)
    request = bench.submit(submission(prompt(2100), layers=[0], max_tokens=8))  # a row is 128 bytes
    for _ in range(6):
        bench.step()
    clock.now += 10
    bench.finish()
    assert [rows.start for rows in bench.sink.sent] == [0, 2048, 2100, 2104]
    bench.check(request)


def test_gathered_rows_are_bounded_in_total(make_bench, clock, device):
    bench = make_bench(capture_buffer_mb=1, max_step_tokens=700)
    bench.submit(submission(prompt(2000), layers=[], max_tokens=1))  # three layers of 700 rows are 263 KiB
    bench.step()
    assert not bench.sink.sent
    bench.step()
    if device == "cuda":  # the last pass's rows count once they have reached the host
        torch.cuda.synchronize()
        bench.engine._capture.recorder.send_due()
    assert len(bench.sink.sent) == 1


def test_nan_logits_fail_only_their_request(make_bench):
    bench = make_bench(pages=12)
    with torch.no_grad():
        bench.module.get_input_embeddings().weight[2] = math.nan
    options = {"max_tokens": 12, "top_k": 5, "k": 4, "temperature": 0.5}
    poisoned = bench.submit(submission([*prompt(40), 2], n=2, **options))
    neighbour = bench.submit(submission(prompt(10), **options))
    bench.step()
    # These get the poisoned pages: one as free memory, and one if they were left in the prefix cache.
    later = [bench.submit(submission(tokens, **options)) for tokens in (prompt(2), prompt(40))]
    bench.finish()
    assert all("position 41 are NaN" in str(result.failure) for result in bench.of(poisoned))
    for request in (neighbour, *later):
        bench.check(request)


def test_a_fault_fails_its_step_and_the_engine_goes_on(make_bench):
    bench = make_bench(max_running=1)
    unlucky, waiting = (bench.submit(submission(prompt(20), layers=[], max_tokens=9)) for _ in range(2))
    bench.step()

    def fault(*_):
        raise MemoryError

    with bench.module.model.layers[1].register_forward_hook(fault):
        bench.step()
    bench.finish()
    (result,) = bench.of(unlucky)
    assert (len(result.tokens), result.failure.reason) == (1, "INTERNAL")
    assert "MemoryError" in str(result.failure)
    bench.check(waiting)


def test_a_pause_sends_unsent_tokens_and_an_abort_ends_with_whole_arrays(make_bench):
    bench = make_bench(max_running=2)
    requests = [bench.submit(submission(prompt(5, seed), k=3, max_tokens=9, layers=[0])) for seed in range(3)]
    for _ in range(4):
        bench.step()
    bench.engine.abort(requests[0].rollouts)
    bench.engine.pause(PAUSE_MODE_KEEP)
    bench.step()
    results = [bench.of(request)[0] for request in requests]
    assert [(len(each.tokens), each.ended) for each in results] == [(4, True), (4, False), (0, False)]
    bench.engine.abort([*requests[1].rollouts, *requests[2].rollouts])
    bench.step()
    assert [(each.finish_reason, each["top_logprobs"].shape) for each in results] == [
        (ABORT, (count, 3)) for count in (4, 4, 0)
    ]
    for request in requests[:2]:
        request.max_tokens = 4
        bench.check(request)
    bench.finish()


def test_unstored_seconds_counts_gathered_and_unacknowledged_rows(make_bench):
    bench = make_bench()
    bench.submit(submission(prompt(5), max_tokens=4, layers=[0]))
    assert bench.engine.describe().unstored_seconds == 0
    bench.step()
    bench.step()
    assert bench.engine.describe().unstored_seconds > 0
    bench.finish()
    assert bench.engine.describe().unstored_seconds == 0
    bench.sink.oldest_unacknowledged = bench.sink.sent[0].since - 100
    assert bench.engine.describe().unstored_seconds > 100


def test_scoring_never_holds_logits_for_the_whole_sequence(make_bench):
    bench = make_bench(pages=1024)
    rows = []
    bench.module.get_output_embeddings().register_forward_hook(lambda _, __, logits: rows.append(logits.shape[1]))
    for seed in range(3):
        bench.submit(submission(prompt(1000, seed), scored=prompt(2000)))
    bench.finish()
    assert sum(rows) == 6000
    assert max(rows) <= 128 + 3
