"""One of two FSDP ranks on gloo. Both make the same calls, and each prints their outcomes as a JSON list.

Its arguments are RANK STORE_FILE ROUTER MODEL SAVED. It takes an optimizer step, whose result rank 0 saves in SAVED.
"""

import json
import sys

import torch
from torch import distributed
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM

from rolltap.client import Broadcast, Client, RolltapError, WeightCheck

rank, store_file, address, folder, saved = sys.argv[1:]
distributed.init_process_group("gloo", f"file://{store_file}", rank=int(rank), world_size=2)
model, mesh = AutoModelForCausalLM.from_pretrained(folder), init_device_mesh("cpu", (2,))
for index, layer in enumerate(model.model.layers):
    model.model.layers[index] = fully_shard(checkpoint_wrapper(layer), mesh=mesh)
fully_shard(model, mesh=mesh)

tokens = torch.arange(5, 25)[None]
model(tokens, labels=tokens, use_cache=False).loss.backward()
torch.optim.SGD(model.parameters(), lr=0.1).step()
with torch.no_grad():
    logprobs = model(tokens, use_cache=False).logits[0, :-1].log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
model.reshard()
check, state = WeightCheck(tokens[0], logprobs, 1e-4), model.state_dict()
whole = {name: value.full_tensor() for name, value in state.items()}
if rank == "0":
    (plain := AutoModelForCausalLM.from_pretrained(folder)).load_state_dict(whole)
    plain.save_pretrained(saved)


def outcome(client, weights, version, **options):
    try:
        return client.update_weights(weights, version=version, check=check, **options).update_order
    except RolltapError as failure:
        return str(failure)


first = next(iter(state))
with Client(address) as client:
    outcomes = [
        outcome(client, state, "streamed"),
        outcome(client, {**state, first: state[first] * torch.nan}, "bad"),
        outcome(client, {**state, first: state[first] * torch.nan}, "bad", broadcast=Broadcast("gloo")),
        outcome(client, state, "bad", model="absent"),
        outcome(client, iter([(first, whole[first]), *list(state.items())[1:]]), "bad") if rank == "0" else None,
        outcome(client, model.named_parameters(), "broadcast", broadcast=Broadcast("gloo")),
    ]
distributed.all_reduce(total := torch.ones(1))
print(json.dumps([*outcomes, total.item()]))
distributed.destroy_process_group()
