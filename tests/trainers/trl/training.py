"""A short GRPO run. As a program, it is one of two trainer processes."""

import json
import sys
from functools import partial
from pathlib import Path

import torch
import trl
from datasets import Dataset

from rolltap.client import Client, RolltapError, TelemetryClient
from rolltap.integrations.trl import GRPOTrainer

DIFFERENCE = "sampling/sampling_logp_difference/max"
PROMPTS = ["The quick brown fox", "count every token", "the lazy dog", "while the user"]


def make_trainer(policy, client, folder, config=None, prompts=PROMPTS, more_rewards=(), **keywords):
    """Its `sampled` lists the completions of each batch. Without a client it is TRL's own trainer."""
    sampled = []

    def reward(completion_ids, **_):
        sampled.append(completion_ids)
        return [sum(token % 7 for token in ids) / 10 for ids in completion_ids]

    settings = {
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_steps": 1,
        "max_steps": 3,
        "learning_rate": 0.003,
        "lr_scheduler_type": "constant",
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 8,
        "temperature": 0.8,
    }
    args = trl.GRPOConfig(str(folder), **settings | (config or {}))
    data = Dataset.from_dict({"prompt": prompts})
    kind = partial(GRPOTrainer, client=client) if client else trl.GRPOTrainer
    trainer = kind(policy, [reward, *more_rewards], args, train_dataset=data, eval_dataset=data, **keywords)
    trainer.sampled = sampled
    return trainer


def logged(trainer, name):
    return [entry[name] for entry in trainer.state.log_history if name in entry]


def main(policy, address, telemetry, folder, rank):
    torch.distributed.init_process_group("gloo", init_method=f"file://{folder}/ranks", rank=int(rank), world_size=2)
    with Client(address) as client, TelemetryClient(telemetry) as store:
        # Each process has half of a group.
        trainer = make_trainer(policy, client, folder, {"per_device_train_batch_size": 2}, store=store)
        trainer.train()
        trainer.save_model(f"{folder}/trained")
        report = {"differences": logged(trainer, DIFFERENCE), "sampled": trainer.sampled}
        try:
            make_trainer(
                policy, client, folder, {"per_device_train_batch_size": 2}, options={"model": "absent"}
            ).train()
        except RolltapError as error:
            report["error"] = str(error)
    Path(folder, f"{rank}.json").write_text(json.dumps(report))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
