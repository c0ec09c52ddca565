"""GRPO on one machine: rolltap samples, torch trains, and the new weights go back after every step.

    rolltap up --model HuggingFaceTB/SmolLM2-135M-Instruct --ui-port 7470
    python clients/examples/grpo.py --telemetry 127.0.0.1:7401

The task is to go on from "3 + 4 =" with the sum and nothing else. With --telemetry, the rollouts are stored with
their run, step and reward, so http://127.0.0.1:7470 shows the run as it goes. Each step then also stores the last
layer's residual stream, and reads it back to show its norm.
"""

import argparse
import random
import re
import time
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from rich.progress import Progress
from transformers import AutoModelForCausalLM

from rolltap.client import Capture, Client, Options, Rollout, TelemetryClient

PROMPTS, GROUP, MAX_TOKENS = 6, 8, 3
LEARNING_RATE = 2e-5
CLIP = 0.2
MAX_LOGPROB_GAP = 1e-2


def reward(text: str, answer: int) -> float:
    """1 for the sum and a new line, and less for each part of that."""
    number = re.match(r" (\d+)(\n?)", text)
    return 0.2 + 0.6 * (int(number[1]) == answer) + 0.2 * bool(number[2]) if number else 0.0


def trainer_logprobs(model: Any, rollouts: Sequence[Rollout]) -> torch.Tensor:
    """[rollouts, MAX_TOKENS]. All prompts have one length, and so do all outputs."""
    tokens = torch.tensor(np.stack([np.concatenate([r.prompt_token_ids, r.token_ids]) for r in rollouts])).long()
    logits: torch.Tensor = model(tokens[:, :-1], logits_to_keep=MAX_TOKENS).logits
    return logits.log_softmax(-1).gather(2, tokens[:, -MAX_TOKENS:, None])[:, :, 0]


def residual_norm(store: TelemetryClient, rollouts: Sequence[Rollout], layer: int) -> float:
    """The median norm of the stored rows, over all rollouts and positions."""
    rows = np.concatenate([store.read(r.request_id, "resid_post", layer=layer, wait=60) for r in rollouts])
    return float(np.median(np.linalg.norm(rows.astype(np.float32), axis=1)))


def train_step(
    client: Client, store: TelemetryClient | None, model: Any, optimizer: torch.optim.Optimizer, run: str, step: int
) -> str:
    """Returns a line with the mean reward and entropy, and the largest gap between the two sides' logprobs."""
    version = f"step-{step}"
    client.update_weights(model.state_dict(), version=version)

    pairs = [(random.randint(0, 5), random.randint(0, 4)) for _ in range(PROMPTS)]
    prompts = [f"{a} + {b} =" for a, b in pairs]
    layer = model.config.num_hidden_layers - 1
    options: Options = {"n": GROUP, "max_tokens": MAX_TOKENS, "ignore_eos": True, "seed": step}
    options["readouts"] = ["entropy"]
    if store:
        options |= {"labels": {"run": run, "step": step}, "capture": Capture(["resid_post"], layers=[layer])}
    rollouts = client.generate(prompts, **options)
    if any(span.version != version for rollout in rollouts for span in rollout.weight_versions):
        raise SystemExit("a rollout came from other weights; is another trainer using this router?")
    rewards = torch.tensor([reward(r.text, sum(pairs[r.index // GROUP])) for r in rollouts]).view(PROMPTS, GROUP)
    advantages = ((rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)).view(-1, 1)
    if store:
        store.annotate([r.request_id for r in rollouts], reward=rewards.flatten(), advantage=advantages.flatten())

    log_ratio = trainer_logprobs(model, rollouts) - torch.tensor(np.stack([r.logprobs for r in rollouts]))
    gap = log_ratio.abs().max().item()
    if gap > MAX_LOGPROB_GAP:
        raise SystemExit(f"the sampler's logprobs are {gap:.3g} from the trainer's; run the workers in float32")
    ratio = log_ratio.exp()
    loss = -torch.minimum(ratio * advantages, ratio.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    entropy = np.mean([r.readouts["entropy"] for r in rollouts])
    line = f"reward {rewards.mean():.2f}  entropy {entropy:.2f}  logprob gap {gap:.0e}"
    return f"{line}  residual norm {residual_norm(store, rollouts, layer):.1f}" if store else line


def main() -> None:
    parser = argparse.ArgumentParser(description="Train with GRPO on rollouts from rolltap.")
    parser.add_argument("--router", default="127.0.0.1:7400")
    parser.add_argument("--telemetry", help="HOST:PORT of the telemetry service.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--run", default=time.strftime("grpo-%Y%m%d-%H%M%S"), help="The run's name in the store.")
    parser.add_argument("--steps", type=int, default=15)
    arguments = parser.parse_args()

    random.seed(0)
    model = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, weight_decay=0, fused=True)
    began = time.monotonic()
    with (
        Client(arguments.router) as client,
        TelemetryClient(arguments.telemetry) if arguments.telemetry else nullcontext() as store,
        Progress() as progress,
    ):
        for step in progress.track(range(arguments.steps), description="Training"):
            line = train_step(client, store, model, optimizer, arguments.run, step)
            print(f"step {step:2}  {line}  {time.monotonic() - began:.0f} s", flush=True)


if __name__ == "__main__":
    main()
