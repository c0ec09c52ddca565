"""The independent answer for readouts and edits: one transformers forward pass, with plain hooks and NumPy."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from rolltap.client import Steer
from tests.support import reference

# Every backend has these.
SITES = [("embed", None), ("resid_pre", 0), ("resid_pre", 2), ("attn_out", 1), ("mlp_out", 0), ("resid_post", 1)]
SITES += [("resid_post", 2), ("final_ln", None)]


def vector(*shape, seed=0):
    return np.random.default_rng([*shape, seed]).normal(size=shape).astype(np.float32)


@dataclass
class EditedPass:
    prompt_length: int
    logits: np.ndarray  # [T, vocabulary]
    rows: dict  # by (hook, layer): [P+T-1, width]

    def logprobs(self, temperature=1.0):
        return torch.from_numpy(self.logits / (temperature or 1.0)).log_softmax(1).numpy()

    def readout(self, readout, temperature=1.0):
        if readout == "entropy":
            return entropy(self.logits / (temperature or 1.0))
        rows = self.rows[readout.hook, readout.layer][self.prompt_length - 1 :]
        return (rows.astype(np.float64) @ np.transpose(readout.weight) + readout.bias).astype(np.float32)


def entropy(logits):
    return torch.distributions.Categorical(logits=torch.as_tensor(logits).double()).entropy().float().numpy()


def edited_pass(name, prompt_ids, output_ids, edits=()):
    """`edits` are the client's. The model has Llama's module names, or at least its `layers`."""
    model, rows = reference.load(name), {}
    base, length = model.base_model, len(prompt_ids)
    modules = {("embed", None): model.get_input_embeddings(), ("final_ln", None): getattr(base, "norm", None)}
    for number, layer in enumerate(base.layers):
        modules["attn_out", number] = getattr(layer, "self_attn", None)
        modules["mlp_out", number] = getattr(layer, "mlp", None)
        modules["resid_post", number] = layer

    def changed(sites, tensor):
        values = tensor[0].numpy().copy()
        for edit in edits:
            for layer in np.ravel(edit.layer):
                if (edit.hook, layer) in sites:
                    _apply(edit, values[_window(edit, length)])
        rows.update(dict.fromkeys(sites, values))
        return torch.from_numpy(values.copy())[None]

    def on_output(site, _module, _args, output):
        sites = [site, ("resid_pre", site[1] + 1)] if site[0] == "resid_post" else [site]
        return (changed(sites, output[0]), *output[1:]) if isinstance(output, tuple) else changed(sites, output)

    def on_first_input(_module, args):
        return changed([("resid_pre", 0)], args[0]), *args[1:]

    with ExitStack() as hooks, torch.no_grad():
        hooks.enter_context(base.layers[0].register_forward_pre_hook(on_first_input))
        for site, module in modules.items():
            if module:
                hooks.enter_context(module.register_forward_hook(partial(on_output, site)))
        ids = [*map(int, prompt_ids), *map(int, output_ids)][:-1]
        logits = model(torch.tensor([ids]), use_cache=False).logits[0]
    return EditedPass(length, logits[length - 1 :].numpy(), rows)


def _window(edit, prompt_length):
    if isinstance(edit.tokens, range):
        return slice(edit.tokens.start, edit.tokens.stop)
    start = max(edit.start, prompt_length if edit.tokens == "output" else 0)
    return slice(start, min(prompt_length, edit.end or prompt_length) if edit.tokens == "prompt" else edit.end)


def _apply(edit, rows):
    if isinstance(edit, Steer):
        rows += edit.scale * edit.vector
    elif edit.direction is None:
        rows[:] = 0
    else:
        direction = edit.direction.astype(np.float64)
        rows -= np.outer(rows @ direction, direction) / (direction @ direction)
