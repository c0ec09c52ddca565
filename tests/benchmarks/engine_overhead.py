"""The CPU time for each token outside the model: a backend against the same engine's stock HTTP server.

Slow CPU kernels hide overhead in a ratio of speeds, so this takes the model out. Both sides serve a one-layer model
with 320 ids, on one thread, behind a router. A round is 4 prompts of 32 tokens, with 8 samples of 100 tokens each and
k=128. Its cost is the CPU time of the router and of the worker's or the server's whole process tree, less the
time that `model_clock` finds inside the model's modules. What remains is scheduling, sampling, and moving the results.
"""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np

from rolltap.client import Client
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.benchmarks.sampling import SAMPLES, K
from tests.engines.processes import ENGINES, running
from tests.engines.stock import servers
from tests.engines.workers import ready_address
from tests.support import reference
from tests.support.models import VOCAB_SIZE, tiny_model
from tests.support.services import process

PROMPTS, TOKENS = 4, 100
_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "tie_word_embeddings": False}
# The stock servers' own limits in `servers.real`.
_RUNNING, _STOCK = 16, {"vllm": servers.RAW, "sglang": servers.SGLANG}


def _clock(folder):
    return {"PYTHONPATH": str(Path(__file__).with_name("model_clock")), "MODEL_CLOCK": mkdtemp(dir=folder)}


def _side(stack, model, folder, url, pid, clock):
    """Returns a function that does one round, and returns its tokens for each CPU second outside the model."""
    flags = "--model", model, "--worker", url, "--http-port", 0, "--data-dir", mkdtemp(dir=folder)
    router = stack.enter_context(process("router", *flags))
    client = stack.enter_context(Client(router.address))

    def outside():
        inside = sum(np.fromfile(file)[0] for file in Path(clock["MODEL_CLOCK"]).iterdir())
        assert inside
        return cpu_seconds(pid) + cpu_seconds(router.process.pid) - inside

    def generate(tokens):
        prompts = list(np.random.default_rng().integers(3, VOCAB_SIZE, (PROMPTS, 32)))
        return client.generate(prompts, n=SAMPLES, max_tokens=tokens, ignore_eos=True, top_logprobs=K)

    def rate():
        before = outside()
        return sum(len(rollout.token_ids) for rollout in generate(TOKENS)) / (outside() - before)

    last = generate(4)[-1]
    arrays = last.token_ids, last.logprobs, last.top_token_ids, last.top_logprobs
    reference.assert_logprobs(reference.solo(model, last.prompt_token_ids, last.token_ids).logprobs(), *arrays)
    return rate


def _compare(engine, rounds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        model = tiny_model(folder / "model", "qwen3_moe", num_hidden_layers=1, head_dim=32, **_MOE)
        side = partial(_side, stack, model, folder)
        command = ["rolltap", "worker", "--backend", engine, "--port", 0, "--model", model, "--max-running", _RUNNING]
        worker = stack.enter_context(
            running(engine, [*command, "--threads", 1], folder / "log", **(clock := _clock(folder)))
        )
        sides = {"ours": side(f"grpc://{ready_address(worker)}", worker.process.pid, clock)}
        server = stack.enter_context(servers.real(_STOCK[engine], model, folder, **(clock := _clock(folder))))
        sides["peer"] = side(server.url, server.pid, clock)
        rates = in_turns(sides, rounds, warm_up=False)
    return Comparison("tokens per CPU second outside the model", rates["ours"], rates["peer"])


def run(rounds=3):
    return {f"{engine}_overhead_vs_stock": _compare(engine, rounds) for engine in ENGINES}
