"""Trains a linear probe on stored activations: is this token of Python source inside a string or a comment?

    rolltap up --model HuggingFaceTB/SmolLM2-135M-Instruct
    python clients/examples/probe.py

The texts are one function from each of many modules of the standard library, and Python's tokenizer gives the labels.
The same word can be code or prose, so a probe beats a table of token ids only if the activations hold the context.
"""

import argparse
import ast
import io
import random
import sysconfig
import tokenize
from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from pathlib import Path
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, layer_norm
from torch.utils.data import DataLoader
from transformers import AutoTokenizer

from rolltap.client import Capture, Client, TelemetryClient
from rolltap.data import ActivationBatch, ActivationDataset

TOKENS, EPOCHS, LEARNING_RATE = 128, 5, 1e-2

Labels = Mapping[str, list[bool]]  # for each request, by position


def functions(choice: random.Random) -> Iterator[str]:
    paths = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    for path in choice.sample(paths, len(paths)):
        with tokenize.open(path) as file:
            source = file.read()
        lines = source.split("\n")
        nodes = (node for node in ast.parse(source).body if isinstance(node, ast.FunctionDef))
        if long := [body for node in nodes if len(body := lines[node.lineno - 1 : node.end_lineno]) >= 12]:
            yield "\n".join(choice.choice(long)) + "\n"


def labelled(tokenizer: Any, source: str) -> tuple[list[int], list[bool]]:
    """Token ids, and whether each token's last character is in a string or a comment."""
    starts = [0, 0, *accumulate(map(len, io.StringIO(source)))]  # of each line, counted from 1
    prose: set[int] = set()
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT or "STRING" in tokenize.tok_name[token.type]:
            prose.update(range(starts[token.start[0]] + token.start[1], starts[token.end[0]] + token.end[1]))
    encoded = tokenizer(source, return_offsets_mapping=True, truncation=True, max_length=TOKENS)
    return encoded["input_ids"], [end - 1 in prose for _, end in encoded["offset_mapping"]]


def features(batch: ActivationBatch) -> torch.Tensor:
    # A text's first token has a far larger norm than the others.
    return layer_norm(batch.activations.float(), batch.activations.shape[1:])


def targets(batch: ActivationBatch, labels: Labels) -> torch.Tensor:
    rows = zip(batch.request_ids, batch.positions.tolist(), strict=True)
    return torch.tensor([labels[request_id][position] for request_id, position in rows])


def train(dataset: ActivationDataset, labels: Labels) -> tuple[torch.nn.Linear, Counter[int]]:
    """Returns the probe, and for each token id how much more often it was prose than code."""
    probe, votes = torch.nn.Linear(dataset.row_shape[0], 1), Counter[int]()
    optimizer = torch.optim.AdamW(probe.parameters(), LEARNING_RATE)
    loader = DataLoader(dataset, batch_size=None)
    for epoch in range(EPOCHS):
        dataset.set_epoch(epoch)
        for batch in loader:
            truth = targets(batch, labels)
            optimizer.zero_grad()
            binary_cross_entropy_with_logits(probe(features(batch))[:, 0], truth.float()).backward()
            optimizer.step()
            for token_id, is_prose in zip(batch.token_ids.tolist(), truth.tolist(), strict=True):
                votes[token_id] += 1 if is_prose else -1
    return probe, votes


@torch.no_grad()
def evaluate(dataset: ActivationDataset, labels: Labels, probe: torch.nn.Linear, votes: Counter[int]) -> None:
    right, usual = Counter[str](), votes.total()
    for batch in dataset:
        guesses = {
            "most common label": torch.tensor(usual > 0),
            "most common label of the token id": torch.tensor([votes[i] or usual for i in batch.token_ids.tolist()])
            > 0,
            "linear probe": probe(features(batch))[:, 0] > 0,
        }
        right.update({name: int((guess == targets(batch, labels)).sum()) for name, guess in guesses.items()})
    for name, count in right.items():
        print(f"{count / dataset.rows:7.1%}  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the one that is being served")
    parser.add_argument("--router", default="127.0.0.1:7400")
    parser.add_argument("--telemetry", default="127.0.0.1:7401")
    parser.add_argument("--layer", type=int, default=11)
    parser.add_argument("--functions", type=int, default=80, help="a quarter of them are held out")
    arguments = parser.parse_args()
    if arguments.functions < 4:
        parser.error("--functions must be at least 4")

    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(arguments.model)
    texts = [labelled(tokenizer, source) for source in islice(functions(random.Random(0)), arguments.functions)]
    print(f"Capturing layer {arguments.layer} for {len(texts)} functions.", flush=True)
    with Client(arguments.router) as client, TelemetryClient(arguments.telemetry) as store:
        capture = Capture(hooks=["resid_post"], layers=[arguments.layer], tokens="prompt")
        rollouts = client.generate([token_ids for token_ids, _ in texts], max_tokens=1, capture=capture)
        labels = {rollout.request_id: truth for rollout, (_, truth) in zip(rollouts, texts, strict=True)}
        ids, split = list(labels), len(labels) // 4
        held_out, training = (
            ActivationDataset(store, part, "resid_post", arguments.layer, batch_size=256, wait=60)
            for part in (ids[:split], ids[split:])
        )
        probe, votes = train(training, labels)
        print(f"Trained on {training.rows} tokens. Accuracy on {held_out.rows} tokens of {split} other modules:")
        evaluate(held_out, labels, probe, votes)


if __name__ == "__main__":
    main()
