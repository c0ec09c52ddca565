"""Whatever the scheduler does, each rollout's logprobs, top-k and activations equal a solo forward pass."""

import random

import pytest

from tests.worker.harness import prompt, submission


@pytest.mark.parametrize(
    "settings",
    [{}, {"max_step_tokens": 7}, {"max_running": 2}, {"pages": 8}, {"pages": 9, "max_step_tokens": 20}],
    ids=["roomy", "chunked prefill", "slot reuse", "tiny cache", "tiny cache and chunks"],
)
def test_overlapping_uneven_requests(make_bench, dtype, settings):
    bench = make_bench(dtype, **settings)
    shared = prompt(40)
    requests = []
    for message in [
        submission([*shared, 5, 6], n=3, k=128, layers=[], max_tokens=30),
        submission([7], k=5, layers=[1], max_tokens=50, temperature=0.7),
        submission(shared + prompt(50), k=20, max_tokens=12, top_p=0.9),
        submission(prompt(16), n=2, layers=[2, 0], max_tokens=40, top_k=10, stream=True),
        submission(shared, n=2, k=1, layers=[0], max_tokens=1),
        submission(shared[:33], n=2, max_tokens=25, temperature=0),
    ]:
        requests.append(bench.submit(message))
        bench.step()
        bench.step()
    bench.finish()
    for request in requests:
        bench.check(request)
    assert max(bench.step_tokens) <= settings.get("max_step_tokens", 2048)


@pytest.mark.parametrize("seed", range(4))
def test_random_traffic_with_cancels_and_telemetry_stalls(make_bench, seed):
    rng = random.Random(seed)
    bench = make_bench(pages=rng.randint(5, 12), max_running=rng.randint(2, 8), max_step_tokens=rng.randint(5, 60))
    live = {}
    for _ in range(14):
        tokens = prompt(50, rng.randrange(2))[: rng.randint(1, 50)]
        layers = rng.choice([None, [1]])
        message = submission(tokens, rng.randint(1, 3), k=3, layers=layers, max_tokens=rng.randint(1, 28))
        request = bench.submit(message)
        live[request] = list(request.rollouts)
        bench.sink.full = rng.random() < 0.3
        for _ in range(rng.randrange(8)):
            bench.step()
        if rng.random() < 0.3:
            bench.engine.cancel([live[request].pop(0)])
    bench.sink.full = False
    bench.finish()
    for request, rollouts in live.items():
        if rollouts:
            bench.check(request, rollouts)


def test_a_long_sequence_beside_short_ones(make_bench, dtype):
    bench = make_bench(dtype, max_step_tokens=256)
    requests = [bench.submit(submission(prompt(length), n=2, k=4, max_tokens=8)) for length in (3, 700, 9, 120)]
    bench.finish()
    for request in requests:
        bench.check(request)
