"""Measures two or more sides in turns, so that a change in the machine's speed meets them all alike."""

from dataclasses import dataclass
from importlib import import_module
from statistics import median

import psutil


@dataclass
class Comparison:
    """Rates from the same rounds. Higher is better. Without a peer, it is a figure and no ratio."""

    unit: str
    ours: list[float]
    peer: list[float] | None = None

    @property
    def ratios(self):
        return [ours / peer for ours, peer in zip(self.ours, self.peer, strict=True)]


def run_module(name, rounds):
    run = import_module(f"tests.benchmarks.{name}").run
    return run(rounds) if rounds else run()


def in_turns(sides, rounds, warm_up=True):
    """`sides` maps a name to a function that does one round's work and returns its rate. Returns the rates by name."""
    if warm_up:
        for side in sides.values():
            side()
    rates = {name: [] for name in sides}
    for number in range(rounds):
        for name in reversed(sides) if number % 2 else sides:
            rates[name].append(sides[name]())
    return rates


def cpu_seconds(pid):
    """What a process and its live children have used so far, in all their threads."""
    process = psutil.Process(pid)
    return sum(sum(each.cpu_times()[:2]) for each in [process, *process.children(recursive=True)])


def spread(values):
    """The median, then the least and the most."""
    digits = 0 if median(values) >= 100 else 2
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(median(values), min(values), max(values), d=digits)
