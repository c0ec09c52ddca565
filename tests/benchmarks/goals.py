"""The least that each ratio must be. `python -m tests.benchmarks.goals FILE` fails if a ratio in FILE is too low."""

import json
import sys
from pathlib import Path

GOALS = {
    "delivery_vs_smg_flat": 1.5,
    "delivery_per_group_vs_smg_flat": 1.3,
    "delivery_vs_smg_nested": 16,
    "delivery_vs_bare_relay": 0.8,
    "stream_vs_smg": 1,
    "stream_per_prompt_vs_smg": 1.1,
    "sglang_delivery_vs_smg": 0.8,
    "sglang_http_delivery_vs_smg": 0.7,
    "late_turn_vs_early": 0.5,
    "routing_at_100x_workers": 0.5,
    "ingest_vs_fsynced_file": 0.55,
    "ingest_at_10x_rows": 0.9,
    "capture_on_vs_off": 0.9,
    "capture_worker_cpu": 0.97,
    "worker_vs_generate": 2,
    "vllm_backend_vs_direct": 0.95,
    "vllm_capture_vs_direct": 0.9,
    "sglang_backend_vs_direct": 0.95,
    "sglang_capture_vs_direct": 0.9,
}


def misses(ratios):
    """A line for each goal that is missed or was not measured."""
    return [
        f"{name}: {ratios[name]:.3f} is below the goal of {goal}" if name in ratios else f"{name}: not measured"
        for name, goal in GOALS.items()
        if not ratios.get(name, 0) >= goal
    ]


if __name__ == "__main__":
    sys.exit("\n".join(misses(json.loads(Path(sys.argv[1]).read_text()))) or None)
