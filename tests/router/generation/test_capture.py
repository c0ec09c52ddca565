"""Which rollouts are captured, and the backlog of those that wait to be scored."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from rolltap._wire import errors, hooks
from rolltap.client import Capture, DeadlineError, NotFoundError, TelemetryClient
from rolltap.router.fleet.worker import Worker
from rolltap.router.generation import recorder
from rolltap.v1 import generation_pb2
from tests.support.canned import CannedWorker
from tests.support.services import eventually
from tests.support.templates import template_path

LATER = {"capture": Capture(["resid_post"], allow_recompute=True), "engine_options": {"only": "the sampler takes it"}}


@pytest.fixture
def store(stack, telemetry):
    return stack.enter_context(TelemetryClient(telemetry))


@pytest.fixture
def sampler(canned):
    worker = canned(engine_options=True)
    worker.description.weight_version = "canned"
    return worker


@pytest.fixture
def new_scorer(canned):
    def start():
        worker = canned(hooks=["resid_post"], score=True)
        worker.description.weight_version = "canned"
        return worker

    return start


def test_a_fraction_of_prompts_is_captured_and_the_rest_run_anywhere(canned, connect, telemetry, store):
    plain, capturing = canned(), canned(hooks=["resid_post"])
    client = connect(plain, capturing, telemetry=telemetry, policy="round_robin")
    rollouts = client.generate([[1]] * 200, n=2, capture=Capture(["resid_post"], fraction=0.25))
    chosen = [rollout.captured for rollout in rollouts]
    assert chosen[::2] == chosen[1::2]
    assert 15 < sum(chosen[::2]) < 95  # over five standard deviations
    asked = [each for each in capturing.submissions if each.HasField("capture")]
    assert {r.request_id for each in asked for r in each.rollouts} == {r.request_id for r in rollouts if r.captured}
    assert all(each.capture == generation_pb2.Capture(hooks=["resid_post"]) for each in asked)
    assert plain.submissions
    assert not any(each.HasField("capture") for each in plain.submissions)
    store.request(rollouts[chosen.index(True)].request_id, wait=60)
    with pytest.raises(NotFoundError):
        store.request(rollouts[chosen.index(False)].request_id)


def test_a_sessions_turns_are_chosen_together_and_store_each_row_once(canned, connect, telemetry):
    worker = canned(hooks=["resid_post"])
    client = connect(worker, telemetry=telemetry, chat_template=template_path("qwen3"))
    seen = set()
    while len(seen) < 2:
        session = client.create_session(capture=Capture(["resid_post"], fraction=0.5), extend_after_length=True)
        chosen = hooks.is_chosen(generation_pb2.Capture(fraction=0.5), session.id)
        seen.add(chosen)
        question = {"role": "user", "content": "Why?"}
        first = session.chat([question], idempotency_key="once")
        repeat = session.chat([question], idempotency_key="once")
        second = session.chat([question, first.message, question])
        assert [reply.rollout.captured for reply in (first, repeat, second)] == [chosen] * 3
        stored = len(first.rollout.prompt_token_ids) + len(first.rollout.token_ids) - 1
        assert worker.submissions[-1].capture_start == stored * chosen


@pytest.mark.parametrize("scored", [True, False])
def test_a_turn_points_to_recomputed_rows_only_once_they_exist(sampler, new_scorer, connect, telemetry, store, scored):
    scorer = new_scorer()
    scorer.failure = None if scored else errors.error("OVERLOADED", "full")
    client = connect(sampler, scorer, telemetry=telemetry, chat_template=template_path("qwen3"))
    session, question = client.create_session(extend_after_length=True), {"role": "user", "content": "Why?"}
    first = session.chat([question], **LATER)
    assert bool(store.request(first.rollout.request_id, wait=60).series) == scored
    scorer.failure = None
    store.request(session.chat([question, first.message, question], **LATER).rollout.request_id, wait=60)
    assert bool(scorer.submissions[-1].capture_start) == scored


def test_a_failed_scoring_is_retried_elsewhere(sampler, new_scorer, connect, telemetry, store, monkeypatch):
    def fail_the_first_scoring(worker, submission, *rest):
        worker.failure = errors.error("INTERNAL", "out of memory") if submission.attempt == 1 else None
        return run(worker, submission, *rest)

    scorers, run = (new_scorer(), new_scorer()), CannedWorker._run
    monkeypatch.setattr(CannedWorker, "_run", fail_the_first_scoring)
    [rollout] = connect(sampler, *scorers, telemetry=telemetry).generate([[1, 2]], **LATER)
    record = store.request(rollout.request_id, wait=60)
    sound, broken = sorted(scorers, key=lambda worker: worker.failure is not None)
    assert record.workers == [sampler.url, broken.url, sound.url]
    assert record.series
    assert not sampler.submissions[0].HasField("capture")
    assert (sound.submissions[0].attempt, sound.submissions[0].capture.allow_recompute) == (2, False)


def test_a_scoring_insists_on_the_weights_that_sampled(sampler, new_scorer, connect, telemetry, store):
    scorer = new_scorer()
    scorer.failure = errors.error("OTHER_WEIGHTS", "an update came first")
    [rollout] = connect(sampler, scorer, telemetry=telemetry).generate([[1, 2]], **LATER)
    with pytest.raises(NotFoundError, match="was not captured"):
        store.read(rollout.request_id, "resid_post", 0, wait=3600)
    assert {submission.weight_version for submission in scorer.submissions} == {"canned"}


def test_a_full_backlog_holds_back_new_prompts(sampler, new_scorer, connect, telemetry, monkeypatch):
    monkeypatch.setattr(recorder, "MAX_BACKLOG", 2)
    scorer = new_scorer()
    scorer.held = True
    client = connect(sampler, scorer, telemetry=telemetry)
    client.generate([[1]], n=2, **LATER)
    with pytest.raises(DeadlineError):
        client.generate([[1]], timeout=0.3, **LATER)
    assert len(sampler.submissions) == 1
    assert not client.generate([[1]], engine_options=LATER["engine_options"])[0].captured
    scorer.held = False
    assert client.generate([[1]], **LATER)[0].captured


@pytest.mark.parametrize("change", ["pause", "update"])
def test_the_backlog_is_scored_before_the_fleet_changes(sampler, new_scorer, connect, telemetry, store, change):
    scorer = new_scorer()
    scorer.held, scorer.description.capabilities.max_running = True, 1
    client = connect(sampler, scorer, telemetry=telemetry)
    rollouts = client.generate([[1]], n=5, **LATER)
    eventually(lambda: scorer.running)
    with ThreadPoolExecutor() as pool:
        call = pool.submit(client.pause if change == "pause" else lambda: client.update_weights("/w", version="2"))
        with pytest.raises(TimeoutError):
            call.result(0.3)
        scorer.held = False
        call.result()
    assert all(store.request(rollout.request_id, wait=60).series for rollout in rollouts)


def test_a_worker_is_asked_about_a_request_once(canned, connect, monkeypatch):
    asked, check = [], Worker._refusal
    client = connect(canned(), canned(), health_interval=3600)
    monkeypatch.setattr(Worker, "_refusal", lambda worker, request: asked.append(worker.url) or check(worker, request))
    client.generate([[1]] * 8)
    assert len(asked) == len(set(asked)) == 2


@pytest.mark.parametrize("version", ["canned", "newer"])
def test_lost_rows_are_made_again_only_on_the_weights_that_sampled(new_scorer, connect, telemetry, caplog, version):
    lost, spare = new_scorer(), new_scorer()
    lost.description.unstored_seconds, spare.description.weight_version = 3600, version
    client = connect(lost, telemetry=telemetry)
    [rollout] = client.generate([[1, 2]], capture=Capture(["resid_post"]))
    client.add_worker(spare.url)
    client.remove_worker(lost.url)
    eventually(lambda: spare.submissions or f"{rollout.request_id} may lack activations" in caplog.text)
    assert len(spare.submissions) == (version == "canned")
