"""Every service is restarted in turn, as a process and with SIGTERM, and no call fails."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import pytest

from rolltap.client import Capture, Client, TelemetryClient
from tests.support import reference
from tests.support.services import eventually, process
from tests.support.valkey import free_port, valkey

PATIENCE = 600  # seconds, for busy cores
PROMPTS = [list(range(3, 3 + length)) for length in (3, 21)]
SEEDED = {"seed": 1, "ignore_eos": True}
CAPTURE = Capture(["resid_post"], [1])
QUESTION = {"role": "user", "content": "Why?"}


class Service:
    def __init__(self, stack, name, *arguments):
        self._port = free_port()
        self.address = f"127.0.0.1:{self._port}"
        self._command = (name, *arguments, "--stop-seconds", PATIENCE)
        self._stack = stack.enter_context(ExitStack())

    def start(self):
        self._child = self._stack.enter_context(process(*self._command, port=self._port))

    def stop(self):
        self._child.process.terminate()
        assert self._child.process.wait() == 0
        self._stack.close()


class Load:
    """Repeats each kind of call in a thread of its own, and keeps the results."""

    def __init__(self, *calls):
        self.results = {call.__name__: [] for call in calls}
        self.pause = 0  # seconds between calls
        self._over = threading.Event()
        self._pool = ThreadPoolExecutor(len(calls))
        self._threads = [self._pool.submit(self._repeat, call) for call in calls]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._over.set()
        self._pool.shutdown()
        for thread in self._threads:
            thread.result()

    def wait_for_each_kind(self):
        before = {name: len(results) for name, results in self.results.items()}
        eventually(lambda: self._over.is_set() or all(len(self.results[name]) > before[name] for name in before))

    def _repeat(self, call):
        try:
            while not self._over.wait(self.pause):
                self.results[call.__name__].append(call())
        finally:
            self._over.set()


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_rolling_restart_under_load_fails_no_call(tiny_moe, tmp_path):
    with ExitStack() as stack:
        sessions = stack.enter_context(valkey(tmp_path / "valkey"))
        telemetry = Service(stack, "telemetry", "--data-dir", tmp_path)
        shared = ("--model", tiny_moe, "--telemetry", telemetry.address)
        workers = [Service(stack, "worker", *shared, "--device", "cpu", "--threads", 1) for _ in range(2)]
        # With one attempt, a move that counted as a failure would fail its call.
        flags = ("--store", sessions, "--max-attempts", 1, "--max-connection-age", 3, "--health-timeout", PATIENCE)
        fleet = [f"--worker=grpc://{worker.address}" for worker in workers]
        routers = [Service(stack, "router", *shared, *flags, *fleet) for _ in range(2)]
        with ThreadPoolExecutor(5) as pool:
            list(pool.map(Service.start, [telemetry, *workers, *routers]))
        client = stack.enter_context(Client(",".join(each.address for each in routers), retry_seconds=PATIENCE))
        store = stack.enter_context(TelemetryClient(telemetry.address, retry_seconds=PATIENCE))

        def generate():
            return client.generate(PROMPTS, n=2, max_tokens=40, capture=CAPTURE, **SEEDED)

        def stream():
            return list(client.stream(PROMPTS[:1], max_tokens=200, capture=CAPTURE, **SEEDED))

        def score():
            return client.score(PROMPTS, [[9, 8, 7]] * 2)

        def chat():
            return [client.chat([QUESTION], max_tokens=20, **SEEDED).rollout]

        def session():
            own = client.create_session(extend_after_length=True, max_tokens=8, capture=CAPTURE, **SEEDED)
            first = own.chat([QUESTION])
            second = own.chat([QUESTION, first.message, QUESTION])
            return [first.rollout, second.rollout], own.turns(), own.samples()

        def read():
            [rollout] = client.generate(PROMPTS[:1], max_tokens=4, capture=CAPTURE, **SEEDED)
            return rollout, store.read(rollout.request_id, "resid_post", 1, wait=PATIENCE)

        def all_serving(router):
            with Client(router.address) as one:
                return [worker.state for worker in one.workers()] == ["serving"] * 2

        eventually(lambda: all(map(all_serving, routers)))
        undisturbed = {call.__name__: call() for call in (generate, stream, score, chat)}
        with Load(generate, stream, score, chat, session, read) as load:
            for service in (workers[0], routers[0], telemetry, workers[1], routers[1]):
                load.wait_for_each_kind()
                service.stop()
                load.pause = 2  # or a slow start would leave thousands of results to check
                service.start()
                eventually(lambda: all(map(all_serving, routers)))
                load.pause = 0
            load.wait_for_each_kind()
        _check(tiny_moe, store, load.results, undisturbed)


def _check(model, store, results, undisturbed):
    print("calls:", {name: len(each) for name, each in results.items()})
    passes = {}

    def solo(prompt, tokens):
        key = tuple(prompt), tuple(tokens)
        if key not in passes:
            passes[key] = reference.solo(model, prompt, tokens)
        return passes[key]

    def check_rollout(pieces, rows=None):
        tokens, logprobs = (np.concatenate([getattr(p, name) for p in pieces]) for name in ("token_ids", "logprobs"))
        alone = solo(pieces[0].prompt_token_ids, tokens)
        reference.assert_logprobs(alone.logprobs(), tokens, logprobs)
        if rows is not None:
            reference.assert_close(rows, alone.resid_post[1])

    def stored(rollout):
        return store.read(rollout.request_id, "resid_post", 1, wait=60)

    for name, first in undisturbed.items():
        for result in results[name]:
            assert _tokens(result) == _tokens(first)
            for pieces in [result] if name == "stream" else [[rollout] for rollout in result]:
                check_rollout(pieces, stored(pieces[0]) if name in ("generate", "stream") else None)
    for rollout, rows in results["read"]:
        check_rollout([rollout], rows)
    for rollouts, turns, [sample] in results["session"]:
        assert [turn.request_id for turn in turns] == [rollout.request_id for rollout in rollouts]
        assert sample.token_ids[sample.loss_mask == 1].tolist() == _tokens(rollouts)
        alone = solo(sample.token_ids[:1], sample.token_ids[1:])
        expected = alone.logprobs()[range(len(sample.token_ids) - 1), sample.token_ids[1:]]
        reference.assert_close(sample.logprobs[1:], expected * sample.loss_mask[1:])
        reference.assert_close(store.read_sample(sample, "resid_post", 1, wait=60), alone.resid_post[1])


def _tokens(rollouts):
    return list(itertools.chain.from_iterable(rollout.token_ids.tolist() for rollout in rollouts))
