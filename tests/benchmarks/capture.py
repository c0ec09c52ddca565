"""The worker's speed when it stores every layer's residual stream, against the same worker when it captures nothing.

SmolLM2-135M in float32, a router and the telemetry service with embedded ClickHouse share the machine. A round has 4
fresh prompts of 256 tokens with 8 samples each, of 16, 32, 48 and 64 tokens, and k=128. With capture that is 157 MB of
`resid_post`, and the round ends when the worker has had every row acknowledged. Each round starts once the telemetry
service is idle, so that none pays for the one before. `capture_worker_cpu` counts the CPU time of the worker's process
alone, which is what capture costs a worker whose telemetry service is on another machine, plus any time for which its
threads spin while the service has a core.
"""

import time
from contextlib import ExitStack
from tempfile import TemporaryDirectory

import grpc

from rolltap.client import Capture, Client, TelemetryClient
from rolltap.v1.worker_pb2 import DescribeRequest
from rolltap.v1.worker_pb2_grpc import WorkerServiceStub
from tests.benchmarks.measure import Comparison, cpu_seconds, in_turns
from tests.benchmarks.sampling import USEFUL_TOKENS, fresh_prompts, roll_out
from tests.support import reference
from tests.support.models import SMOLLM2
from tests.support.services import process

_RESIDUALS = Capture(["resid_post"])


def _check(client, store):
    """Also warms the services up."""
    prompts = fresh_prompts()
    rollout = roll_out(client, prompts, lengths=(2, 3, 4, 5), capture=_RESIDUALS)[-1]
    for layer, expected in enumerate(reference.solo(SMOLLM2, prompts[-1], rollout.token_ids).resid_post):
        reference.assert_close(store.read(rollout.request_id, "resid_post", layer, wait=30), expected, 1e-2)


def _wait_until_idle(pid):
    used = 0
    while (now := cpu_seconds(pid)) - used > 0.025:
        used = now
        time.sleep(0.25)


def run(rounds=7):
    with ExitStack() as stack:
        enter = stack.enter_context
        folder = enter(TemporaryDirectory())
        telemetry = enter(process("telemetry", "--data-dir", folder))
        shared = "--model", SMOLLM2, "--telemetry", telemetry.address
        worker = enter(process("worker", *shared, "--device", "cpu"))
        fleet = "--worker", f"grpc://{worker.address}"
        router = enter(process("router", *shared, *fleet, "--http-port", 0, "--data-dir", folder))
        client, stub = enter(Client(router.address)), WorkerServiceStub(enter(grpc.insecure_channel(worker.address)))

        def rate(capture):
            """Tokens for each second, and for each CPU second of the worker."""
            _wait_until_idle(telemetry.process.pid)
            prompts, used, start = fresh_prompts(), cpu_seconds(worker.process.pid), time.perf_counter()
            roll_out(client, prompts, capture=capture)
            while stub.Describe(DescribeRequest()).unstored_seconds:
                time.sleep(0.005)
            seconds = time.perf_counter() - start
            return USEFUL_TOKENS / seconds, USEFUL_TOKENS / (cpu_seconds(worker.process.pid) - used)

        _check(client, enter(TelemetryClient(telemetry.address)))
        rates = in_turns({"on": lambda: rate(_RESIDUALS), "off": lambda: rate(None)}, rounds, warm_up=False)
    (on, on_cpu), (off, off_cpu) = (map(list, zip(*rates[side], strict=True)) for side in ("on", "off"))
    return {
        "capture_on_vs_off": Comparison("tokens/s", on, off),
        "capture_worker_cpu": Comparison("tokens/CPU s", on_cpu, off_cpu),
    }
