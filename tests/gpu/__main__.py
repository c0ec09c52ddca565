"""Runs the checks that need a GPU, most valuable first, in about 25 minutes. It needs no network.

Arguments choose steps by number. Every model is built from a config, with random weights.
"""

import subprocess
import sys

import torch

_OP = "tests/worker/backends/engine/test_row_op.py"
# Each step's description, its limit in minutes, and its arguments for pytest.
STEPS = {
    "1": ("The torch backend and tap()", 6, ["tests/worker", "tests/gpu/test_tap.py", "--ignore", _OP]),
    "2": ("Captures, probes and edits in a replayed CUDA graph, against an eager pass", 4, [_OP]),
    "3": ("bfloat16 against a plain forward pass, on each installed backend", 8, ["tests/gpu/test_bfloat16.py"]),
    "4": ("An 8B model's speed at batch 1, 32 and 256", 6, ["tests/gpu/test_large_model.py::test_speed"]),
    "5": ("An 8B weight update under load", 4, ["tests/gpu/test_large_model.py::test_updates_under_load"]),
    "6": ("Recovery from running out of memory", 2, ["tests/gpu/test_out_of_memory.py"]),
    "7": ("The memory that a sleep frees, on each installed backend", 8, ["tests/gpu/test_sleep.py"]),
    "8": ("Broadcasts over NCCL, most of which need two GPUs", 3, ["tests/gpu/test_broadcast.py"]),
}


def main():
    if unknown := set(sys.argv[1:]) - set(STEPS):
        sys.exit(f"there is no step {min(unknown)}; the steps are {', '.join(STEPS)}")
    if not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    failed = []
    for number in sys.argv[1:] or STEPS:
        description, minutes, arguments = STEPS[number]
        print(f"Step {number}: {description}", flush=True)
        options = ["-k", "cuda", "-m", "not engines", "-s", "-q", "--timeout", str(60 * minutes)]
        if subprocess.run([sys.executable, "-m", "pytest", *options, *arguments]).returncode:
            failed.append(number)
    sys.exit(f"failed steps: {', '.join(failed)}" if failed else 0)


if __name__ == "__main__":
    main()
