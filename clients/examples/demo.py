"""Starts every service, samples a batch and reads its activations back, and records two runs and a session."""

import argparse
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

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
QUESTIONS = {
    "The capital of Australia is": "Canberra",
    "The largest planet is": "Jupiter",
    "Romeo and Juliet was written by": "Shakespeare",
}
STEPS, GROUP = 6, 4


@contextmanager
def rolltap_up(model: str, backend: str, folder: str) -> Iterator[dict[str, str]]:
    """Runs `rolltap up` on free ports. Yields each service's address."""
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


def record_runs(client: Client, store: TelemetryClient, name: str) -> None:
    """Two runs, as a trainer would record them. Nothing is trained: in one run, the temperature falls instead."""
    answers = list(QUESTIONS.values())

    def sample(run: str, step: int, temperature: float) -> tuple[float, float]:
        rollouts = client.generate(
            list(QUESTIONS),
            n=GROUP,
            max_tokens=8,
            stop=["\n", "."],
            temperature=temperature,
            seed=step,
            labels={"run": f"{name}-{run}", "step": step},
            readouts=["entropy"],
        )
        rewards = [float(answers[rollout.index // GROUP] in rollout.text) for rollout in rollouts]
        store.annotate([rollout.request_id for rollout in rollouts], reward=rewards, wait=30)
        return float(np.mean(rewards)), float(np.mean([rollout.readouts["entropy"].mean() for rollout in rollouts]))

    temperatures = np.linspace(1.3, 0.3, STEPS).tolist()
    with ThreadPoolExecutor(2 * STEPS) as pool:  # all at once, so that the worker makes one batch of them
        cooling = [pool.submit(sample, "cooling", step, temperatures[step]) for step in range(STEPS)]
        steady = [pool.submit(sample, "steady", step, 1.0) for step in range(STEPS)]
    table = Table("Step", "Cooling:\ntemperature", "\nreward", "\nentropy", "Steady at 1.0:\nreward", "\nentropy")
    for step, temperature in enumerate(temperatures):
        table.add_row(str(step), *(f"{x:.2f}" for x in (temperature, *cooling[step].result(), *steady[step].result())))
    print("Two labelled runs on three questions, with a reward for the right answer. Neither run trains the model.")
    Console().print(table)


def record_session(client: Client, name: str) -> None:
    """A conversation that branches after its first reply."""
    labels = {"run": f"{name}-chat", "step": 0}
    session = client.create_session(max_tokens=16, temperature=0, labels=labels, readouts=["entropy"])
    asked = [{"role": "user", "content": "What is the capital of France?"}]
    first = session.chat(asked)
    for country, capital in (("Italy", "Rome"), ("Australia", "Canberra")):
        reply = session.chat([*asked, first.message, {"role": "user", "content": f"And of {country}?"}])
        session.annotate(reward=float(capital in reply.rollout.text), request_id=reply.rollout.request_id)
    print(f"A session of three turns has {len(session.samples())} training samples, one for each branch.")


def say_how_to_open(folder: str) -> None:
    program = Path(sys.executable).with_name("rolltap")
    program = program.relative_to(Path.cwd()) if program.is_relative_to(Path.cwd()) else program
    print(f"Every service has stopped, and the data is in {folder}. To look at it, run this, which loads no model:\n")
    print(f"    {shlex.join([str(program), 'ui', '--data-dir', folder])}\n")
    print("Then open http://127.0.0.1:7470")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--layers", type=int, nargs="+", default=[0, 11])
    parser.add_argument("--backend", choices=["torch", "vllm", "sglang"], default=os.getenv("ROLLTAP_BACKEND", "torch"))
    parser.add_argument("--data-dir", default="rolltap-demo", help="It is kept, and a later demo adds to it.")
    arguments = parser.parse_args()

    print(f"Starting rolltap on {arguments.model}. The first run downloads the model.", flush=True)
    with (
        rolltap_up(arguments.model, arguments.backend, arguments.data_dir) as addresses,
        Client(addresses["router"]) as client,
        TelemetryClient(addresses["telemetry"]) as store,
    ):
        run_job(client, store, arguments.layers)
        name = time.strftime("demo-%m%d-%H%M%S")
        record_runs(client, store, name)
        record_session(client, name)
    say_how_to_open(arguments.data_dir)


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
