"""A worker's scheduling with ten times the running and waiting rollouts: 2,560 and 25,600, against 256 and 2,560.

The scheduler and its page memory run alone, and each step gives every running rollout a token. Rollouts end after 1 to
64 tokens and new ones arrive in their place. A rate is tokens scheduled a second, or rollouts held for each MB of peak
memory.
"""

import gc
import itertools
import math
import time
import tracemalloc

import numpy as np

from rolltap.worker.backends.shared.sampling.sampler import SamplingOptions
from rolltap.worker.backends.shared.sequences import DecodeRequest, DecodeRollout, DecodeSequence
from rolltap.worker.backends.torch.runners.kv_pages import KVMemory
from rolltap.worker.backends.torch.scheduler import Scheduler
from tests.benchmarks.measure import Comparison, in_turns

_RUNNING, _WAITING_PER_RUNNING, _PROMPT_TOKENS = 256, 10, 64


def _arrivals():
    random, sampling = np.random.default_rng(0), SamplingOptions()
    for number in itertools.count():
        prompt = random.integers(0, 50_000, _PROMPT_TOKENS, np.int32)
        request = DecodeRequest(
            None, prompt, [], None, sampling, {}, 1 + number % 64, frozenset(), False, None, math.inf
        )
        yield DecodeSequence(request, {DecodeRollout(request, number, "", 0, 0): None}, (number, 0))


def _speed(running, steps):
    scheduler, arrivals = Scheduler(KVMemory(16 * running), running, 8 * running, 1), _arrivals()
    for sequence in itertools.islice(arrivals, (1 + _WAITING_PER_RUNNING) * running):
        scheduler.add(sequence)
    tokens, start = 0, time.perf_counter()
    for _ in range(steps):
        for span in scheduler.plan(hold_capture=False, arrived_before=math.inf):
            sequence = span.sequence
            scheduler.memory.advance(sequence, span.end)
            if span.logits:
                tokens += 1
                next(iter(sequence.rollouts)).token_count += 1
                sequence.output.append(0)
                if len(sequence.output) == sequence.request.max_tokens:
                    scheduler.remove(sequence)
                    scheduler.add(next(arrivals))
    return tokens / (time.perf_counter() - start)


def _density(running):
    tracemalloc.start()
    _speed(running, steps=12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return (1 + _WAITING_PER_RUNNING) * running / (peak / 1e6)


def run(rounds=5):
    gc.disable()
    rates = in_turns({size: lambda size=size: _speed(size, 64) for size in (10 * _RUNNING, _RUNNING)}, rounds, False)
    return {
        "scheduling_time_10x": Comparison("tokens/s", *rates.values()),
        "scheduling_memory_10x": Comparison("rollouts/MB", [_density(10 * _RUNNING)], [_density(_RUNNING)]),
    }
