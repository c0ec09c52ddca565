"""Turns per router CPU second at a session's 50th turn, against its 2nd. agents.py describes the turns.

Sixteen sessions have taken 49 turns, and sixteen have taken one. In a round, each takes its next turn twelve times,
every time after a new tool result, so each is a new branch that is run and stored. The goal is for gRPC. The same is
reported for the OpenAI route, where the history arrives as JSON.
"""

from functools import partial

from tests.benchmarks.agents import Agent, agents
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns

SESSIONS, BRANCHES = 16, 12
FRONTS = {"late_turn_vs_early": Agent.over_grpc, "late_turn_vs_early_http": Agent.over_http}


def run(rounds=7):
    with agents() as crowd:
        late, early = crowd.start(SESSIONS), crowd.start(SESSIONS)
        crowd.each(late, Agent.go_on, 49)
        crowd.each(early, Agent.go_on, 1)
        crowd.each([late[0], early[0]], Agent.sample)

        def rate(group, front):
            before = cpu_seconds(crowd.pid)
            crowd.each(group, Agent.branch, BRANCHES, front)
            return SESSIONS * BRANCHES / (cpu_seconds(crowd.pid) - before)

        comparisons = {}
        for name, front in FRONTS.items():
            rates = in_turns({"late": partial(rate, late, front), "early": partial(rate, early, front)}, rounds)
            comparisons[name] = Comparison("turns per CPU second", rates["late"], rates["early"])
        return comparisons
