"""Starts every service, samples a batch with its top 128 candidates, and reads the activations back."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rolltap.client import Capture, Client, TelemetryClient

PROMPTS = [
    "2 + 2 =",
    "The capital of France is",
    'def fibonacci(n):\n    """Return the n-th Fibonacci number."""\n',
    "In reinforcement learning, an agent tries actions, sees what reward each one earns, and slowly learns to",
]


@contextmanager
def rolltap_up(model: str, backend: str) -> Iterator[dict[str, str]]:
    """Runs `rolltap up` on free ports and a throwaway folder. Yields each service's address."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "rolltap.cli", "up", "--model", model, "--data-dir", folder]
        command += ["--backend", backend, "--port", "0", "--telemetry-port", "0", "--http-port", "0"]
        # The variable ties its life to our end of its standard input, so it stops even if we are killed.
        environment = {**os.environ, "ROLLTAP_STOP_WITH_STDIN": "1"}
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment) as up:
            try:
                addresses = {}
                for line in up.stdout or ():  # "rolltap router is ready on 127.0.0.1:7400"
                    print(line, end="", flush=True)
                    addresses[line.split()[1]] = line.split()[-1]
                    if "router" in addresses:
                        break
                else:
                    sys.exit(1)  # it has said why
                yield addresses
            finally:
                up.terminate()
                up.wait()


def run_job(client: Client, store: TelemetryClient, layers: list[int]) -> None:
    began = time.monotonic()
    capture = Capture(hooks=["resid_post"], layers=layers)
    rollouts = client.generate(PROMPTS, n=2, max_tokens=16, temperature=0.7, seed=1, top_logprobs=128, capture=capture)
    seconds = time.monotonic() - began

    table = Table("Prompt and output", "P + T", "Mean\nlogprob", "Top-k", "Stored resid_post", show_lines=True)
    for rollout in rollouts:
        assert rollout.top_logprobs is not None
        stored = []
        for layer in layers:
            rows = store.read(rollout.request_id, "resid_post", layer=layer, wait=30)
            norm = np.median(np.linalg.norm(rows.astype(np.float32), axis=1))
            stored.append(f"layer {layer}: {list(rows.shape)}\n  median norm {norm:.0f}")
        table.add_row(
            Text.assemble((PROMPTS[rollout.index // 2], "dim"), (rollout.text, "bold")),
            f"{len(rollout.prompt_token_ids)} + {len(rollout.token_ids)}",
            f"{rollout.logprobs.mean():.2f}",
            Text(str(list(rollout.top_logprobs.shape))),
            Text("\n".join(stored)),
        )
    Console().print(table)
    tokens = sum(len(rollout.token_ids) for rollout in rollouts)
    print(f"{len(rollouts)} rollouts and {tokens} tokens in {seconds:.1f} s, each with P + T - 1 rows in ClickHouse.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 11])
    parser.add_argument("--backend", choices=["torch", "vllm", "sglang"], default=os.getenv("ROLLTAP_BACKEND", "torch"))
    arguments = parser.parse_args()

    print(f"Starting rolltap on {arguments.model}. The first run downloads the model.", flush=True)
    with (
        rolltap_up(arguments.model, arguments.backend) as addresses,
        Client(addresses["router"]) as client,
        TelemetryClient(addresses["telemetry"]) as store,
    ):
        run_job(client, store, arguments.layers)
    print("Every service has stopped.")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
