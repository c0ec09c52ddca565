"""Samplers, and models to plant faults in."""

from contextlib import ExitStack, contextmanager

import torch
from transformers import AutoModelForCausalLM

from rolltap.client import Capture, Client
from rolltap.worker.app import serve
from rolltap.worker.config import WorkerConfig
from tests.support.canned import router
from tests.support.services import in_process

PROMPT = [5, 9, 33, 12, 7, 21, 40, 41]


def load(folder, dtype=torch.float32):
    """A copy of its own, to plant faults in."""
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)


def perturb(weight, share):
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight.data += share * weight.data.std() * noise


def sample(client, hooks=("resid_post",), **options):
    options = {"max_tokens": 12, "seed": 1, "ignore_eos": True, "capture": Capture(hooks), **options}
    return client.generate([PROMPT], **options)[0]


def trainers_logprobs(model, sample, temperature=1.0):
    tokens = torch.tensor(sample.token_ids).long()
    logprobs = (model(tokens[None, :-1]).logits[0] / temperature).log_softmax(-1)
    return torch.cat([torch.zeros(1), logprobs.gather(1, tokens[1:, None])[:, 0]])


@contextmanager
def sampler(folder, telemetry, **settings):
    """A client of a router and a real worker."""
    with ExitStack() as stack:
        config = WorkerConfig(folder, port=0, device="cpu", telemetry=telemetry, weight_version="v1", **settings)
        worker = stack.enter_context(in_process(serve(config)))
        address = stack.enter_context(router(f"grpc://{worker.address}", telemetry=telemetry))
        yield stack.enter_context(Client(address))
