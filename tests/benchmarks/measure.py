"""Measures two or more sides in turns, so that a change in the machine's speed meets them all alike."""

import re
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from statistics import median

import psutil


@dataclass
class Comparison:
    """Rates from the same rounds. Higher is better. Without a peer, it is a figure and no ratio."""

    unit: str
    ours: list[float]
    peer: list[float] | None = None
    most: float | None = None  # set for a figure where lower is better: its goal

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


def peak_kb(pid):
    """A process's largest resident memory so far, in KiB."""
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def describe(name, comparison, goal=None):
    """`goal` is the least ratio."""
    line = f"{name}: {spread(comparison.ours)} {comparison.unit}"
    if comparison.peer:
        line += f" against {spread(comparison.peer)}; ratio {spread(comparison.ratios)}"
    if goal:
        line += f"; goal {goal} {'met' if median(comparison.ratios) >= goal else 'NOT MET'}"
    if comparison.most:
        line += (
            f"; goal of at most {comparison.most:,} {'met' if max(comparison.ours) <= comparison.most else 'NOT MET'}"
        )
    return line


def spread(values):
    """The median, then the least and the most."""
    digits = 0 if median(values) >= 100 else 2
    if len(values) == 1:
        return f"{values[0]:,.{digits}f}"
    return "{:,.{d}f} ({:,.{d}f} to {:,.{d}f})".format(median(values), min(values), max(values), d=digits)
