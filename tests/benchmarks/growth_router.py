"""The router at ten times the tokens, turns and sessions. A ratio of about 1 or more means no faster than the work.

| Name | Small | Work |
|---|---|---|
| tokens | a call for 8 rollouts of 1,000 tokens, k=128 | output tokens |
| turns | a session of 15 turns (agents.py), and then its sample | prompt and output tokens of all its turns |
| samples | that sample alone | its tokens |
| sessions | 15 sessions at once, of two turns each | sessions |

An agent resends its history, so a later turn is more work; turns.py gives the cost of a turn as such.

Time is the router's CPU time, with the small work repeated ten times. Memory is the peak that a new router adds to its
idle size, for the small work and then the large, once.
"""

import tempfile
import threading
from contextlib import contextmanager
from functools import cache, partial

import psutil

from rolltap.client import Client
from tests.benchmarks.agents import Agent, agents
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.benchmarks.peers import stand_in
from tests.support.services import process

TOKENS, TURNS, SESSIONS = 1000, 15, 15


def run(rounds=3):
    comparisons = {}
    with _generating() as (pid, generate):
        comparisons |= _compare("tokens", "tokens", pid, generate, TOKENS, rounds, repeats=10)
    with agents() as crowd:
        comparisons |= _compare("turns", "tokens", crowd.pid, partial(_converse, crowd), TURNS, rounds)
        read = partial(_read, crowd, cache(partial(_after, crowd)))
        comparisons["growth_samples_time"] = _time("tokens", crowd.pid, read, TURNS, rounds, repeats=2)
    with agents() as crowd:
        comparisons |= _compare("sessions", "sessions", crowd.pid, partial(_meet, crowd), SESSIONS, rounds)
    return comparisons


@contextmanager
def _generating():
    def generate(tokens):
        rollouts = client.generate([[1000] * 64], n=8, max_tokens=tokens, top_logprobs=128, ignore_eos=True)
        return sum(len(rollout.top_logprobs) for rollout in rollouts)

    with (
        tempfile.TemporaryDirectory() as folder,
        stand_in("grpc_worker") as worker,
        process("router", "--worker", worker.url, "--data-dir", folder) as router,
        Client(router.address) as client,
    ):
        yield router.process.pid, generate


def _after(crowd, turns):
    group = crowd.start(1)
    crowd.each(group, Agent.go_on, turns)
    return group


def _converse(crowd, turns):
    group = _after(crowd, turns)
    [sample] = crowd.each(group, Agent.sample)
    crowd.end(group)
    return sum(turn.end for turn in sample.turns)


def _read(crowd, after, turns):
    [sample] = crowd.each(after(turns), Agent.sample)
    return len(sample.token_ids)


def _meet(crowd, sessions):
    group = crowd.start(sessions)
    crowd.each(group, Agent.go_on, 2)
    crowd.end(group)
    return sessions


def _compare(name, unit, pid, work, size, rounds, repeats=1):
    """`work(size)` returns how many units it did."""
    return {
        f"growth_{name}_memory": _memory(unit, pid, work, size),
        f"growth_{name}_time": _time(unit, pid, work, size, rounds, repeats),
    }


def _time(unit, pid, work, size, rounds, repeats):
    def rate(size, times):
        before = cpu_seconds(pid)
        return sum(work(size) for _ in range(times)) / (cpu_seconds(pid) - before)

    work(size), work(10 * size)
    sides = {"large": partial(rate, 10 * size, repeats), "small": partial(rate, size, 10 * repeats)}
    rates = in_turns(sides, rounds, warm_up=False)
    return Comparison(f"{unit} per CPU second", rates["large"], rates["small"])


def _memory(unit, pid, work, size):
    router, ended = psutil.Process(pid), threading.Event()
    work(1)
    sizes = [router.memory_info().rss]

    def watch():
        while not ended.wait(0.002):
            sizes.append(router.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    small, large = (work(each) / max((max(sizes) - sizes[0]) / 1e6, 1) for each in (size, 10 * size))
    ended.set()
    return Comparison(f"{unit} per MB", [large], [small])
