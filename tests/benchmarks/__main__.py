"""Runs the benchmarks. docs/reference/benchmarks.md gives their method.

Each module has `run(rounds=...)`, which returns its Comparisons by name.
"""

import argparse
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import median

from tests.benchmarks.goals import GOALS
from tests.benchmarks.measure import describe, run_module

MODULES = (
    "delivery",
    "streaming",
    "turns",
    "routing",
    "processes",
    "ingest",
    "capture",
    "worker",
    "engines",
    "engine_overhead",
    "weights",
    "http_fronts",
    "growth_router",
    "growth_scheduling",
    "growth_storage",
    "sharding",
    "isolation",
    "run_pages",
)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.benchmarks")
    parser.add_argument("modules", nargs="*", help=f"Some of {', '.join(MODULES)}. By default, all.")
    parser.add_argument("--rounds", type=int, help="In place of each benchmark's own number.")
    parser.add_argument("--output", type=Path, default=Path("build/bench.json"), help="Gets the median ratios.")
    arguments = parser.parse_args()
    if unknown := set(arguments.modules) - set(MODULES):
        parser.error(f"there is no benchmark {min(unknown)!r}")

    # A run of some modules keeps the other modules' ratios.
    ratios = json.loads(arguments.output.read_text()) if arguments.modules and arguments.output.exists() else {}
    arguments.output.parent.mkdir(parents=True, exist_ok=True)
    for module in arguments.modules or MODULES:
        # A process each, so that none inherits another's threads, imports or garbage.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            comparisons = process.submit(run_module, module, arguments.rounds).result()
        for name, comparison in comparisons.items():
            print(describe(name, comparison, GOALS.get(name)), flush=True)
            if comparison.peer:
                ratios[name] = median(comparison.ratios)
        arguments.output.write_text(json.dumps(ratios, indent=2) + "\n")


if __name__ == "__main__":
    main()
