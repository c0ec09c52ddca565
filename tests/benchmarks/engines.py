"""The vLLM and SGLang backends, behind a router, against the same engine called through its own Python API.

Both sides run SmolLM2-135M in float32 on all cores, on the CPU set-up of `make engines`. A round has 4 fresh prompts of
256 tokens, with 8 samples of 40 tokens each and k=128. With capture, one layer's `resid_post` goes to the telemetry
service on the same cores, and the round ends when the worker has had every row acknowledged.
"""

import json
import os
import subprocess
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc

from rolltap.client import Capture, Client, TelemetryClient
from rolltap.v1.worker_pb2 import DescribeRequest
from rolltap.v1.worker_pb2_grpc import WorkerServiceStub
from tests.benchmarks.measure import Comparison, in_turns
from tests.benchmarks.sampling import SAMPLES, K, fresh_prompts
from tests.engines.processes import ENGINES, environment, program, running
from tests.engines.workers import ready_address
from tests.support import reference
from tests.support.models import SMOLLM2
from tests.support.services import process

TOKENS, LAYER = 40, 11
_THREADS = str(len(os.sched_getaffinity(0)))
_ONE_LAYER = Capture(["resid_post"], [LAYER])


@contextmanager
def _direct(engine):
    """Yields a function that does one round, and returns its rate."""
    command = [program(engine, "python"), "-P", Path(__file__).with_name(f"direct_{engine}.py"), SMOLLM2, _THREADS]
    variables = environment(engine, OMP_NUM_THREADS=_THREADS)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=variables) as child:

        def answer():
            return json.loads(next(line for line in child.stdout if line.startswith("{")))

        def rate(tokens=TOKENS):
            job, start = (
                {"prompts": fresh_prompts().tolist(), "n": SAMPLES, "max_tokens": tokens, "k": K},
                time.perf_counter(),
            )
            print(json.dumps(job), file=child.stdin, flush=True)
            count = answer()["tokens"]
            assert count == len(job["prompts"]) * SAMPLES * tokens
            return count / (time.perf_counter() - start)

        answer()
        yield rate


def _compare(engine, rounds):
    with ExitStack() as stack:
        enter = stack.enter_context
        folder = Path(enter(TemporaryDirectory()))
        telemetry = enter(process("telemetry", "--data-dir", folder))
        shared = "--model", SMOLLM2, "--telemetry", telemetry.address
        command = ["rolltap", "worker", "--backend", engine, "--port", 0, "--threads", _THREADS, *shared]
        address = ready_address(enter(running(engine, command, folder / "log", OMP_NUM_THREADS=_THREADS)))
        router = enter(
            process("router", *shared, "--worker", f"grpc://{address}", "--http-port", 0, "--data-dir", folder)
        )
        client, stub = enter(Client(router.address)), WorkerServiceStub(enter(grpc.insecure_channel(address)))
        direct = enter(_direct(engine))

        def generate(tokens, capture):
            options = {"n": SAMPLES, "max_tokens": tokens, "ignore_eos": True, "top_logprobs": K, "capture": capture}
            return client.generate(list(fresh_prompts()), **options)

        def rate(capture):
            start = time.perf_counter()
            count = sum(len(rollout.token_ids) for rollout in generate(TOKENS, capture))
            while stub.Describe(DescribeRequest()).unstored_seconds:
                time.sleep(0.005)
            return count / (time.perf_counter() - start)

        direct(3)  # this and the check warm the two sides up
        last = generate(3, _ONE_LAYER)[-1]
        alone = reference.solo(SMOLLM2, last.prompt_token_ids, last.token_ids)
        arrays = last.token_ids, last.logprobs, last.top_token_ids, last.top_logprobs
        reference.assert_logprobs(alone.logprobs(), *arrays, tolerance=1e-2)
        rows = enter(TelemetryClient(telemetry.address)).read(last.request_id, "resid_post", LAYER, wait=30)
        reference.assert_close(rows, alone.resid_post[LAYER], 1e-2)
        sides = {"plain": partial(rate, None), "direct": direct, "captured": partial(rate, _ONE_LAYER)}
        rates = in_turns(sides, rounds, warm_up=False)
    return {
        f"{engine}_backend_vs_direct": Comparison("tokens/s", rates["plain"], rates["direct"]),
        f"{engine}_capture_vs_direct": Comparison("tokens/s", rates["captured"], rates["direct"]),
    }


def run(rounds=3):
    reference.load(SMOLLM2)  # the engines run offline
    return {name: each for engine in ENGINES for name, each in _compare(engine, rounds).items()}
