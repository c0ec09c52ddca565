"""One caller's heavy load must not exhaust a service's memory, or delay another caller's small calls.

Each load runs once on services with default settings, while another process makes a small call every 20 ms. The
figures are the slowest small call, and each service's peak resident memory and CPU seconds during the load. The goals
are 250 ms, and the service's --memory-budget-mb plus 500 MB. A load or a small call that ends wrongly stops the run.

heavy_loads.py has the loads on a router with a canned worker. Three more need other services, and are below. To run
some of them alone: `python -m tests.benchmarks.isolation burst shared_prompt`.
"""

import asyncio
import sys
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import grpc
import numpy as np
import uvloop

from rolltap._wire.channels import MIB
from rolltap._wire.sender import Sender
from rolltap.client import AsyncClient
from rolltap.router.config import RouterConfig
from rolltap.telemetry.config import TelemetryConfig
from rolltap.v1.telemetry_pb2 import ReadRequest
from rolltap.worker.config import WorkerConfig
from tests.benchmarks import small_calls
from tests.benchmarks.agents import http_url
from tests.benchmarks.heavy_loads import LOADS, NO_READ_AHEAD, generate, outcome
from tests.benchmarks.ingest import HOOK, scratch, send
from tests.benchmarks.measure import Comparison, cpu_seconds, describe, peak_kb
from tests.benchmarks.paced_worker import EXPERTS, LAYERS
from tests.benchmarks.peers import stand_in
from tests.support.services import process

SMALL_CALL_MS, SLACK_MB = 250, 500
_CONFIGS = {"router": RouterConfig, "worker": WorkerConfig, "telemetry": TelemetryConfig}


class Figures(dict):
    @contextmanager
    def measuring(self, load, calls, **services):
        """`calls` are the arguments of `small_calls.timing`, and `services` the processes by name."""
        pids = {name: child.process.pid for name, child in services.items()}
        with small_calls.timing(*calls) as seconds:
            before = {name: cpu_seconds(pid) for name, pid in pids.items()}
            for pid in pids.values():
                Path(f"/proc/{pid}/clear_refs").write_text("5")  # resets the peak
            yield
        self[f"{load}_small_call"] = Comparison("ms", [1000 * max(seconds)], most=SMALL_CALL_MS)
        for name, pid in pids.items():
            most = round(_CONFIGS[name].memory_budget_mb * MIB / 1e6) + SLACK_MB
            self[f"{load}_{name}_memory"] = Comparison("MB", [_peak_mb(pid)], most=most)
            self[f"{load}_{name}_cpu"] = Comparison("CPU seconds", [cpu_seconds(pid) - before[name]])


def _peak_mb(pid):
    return peak_kb(pid) * 1024 / 1e6


@contextmanager
def _router(*workers):
    flags = [f"--worker={url}" for url in workers]
    with (
        tempfile.TemporaryDirectory() as folder,
        process("router", *flags, "--http-port", 0, "--data-dir", folder) as router,
    ):
        router.url = http_url(router)
        router.small_calls = (small_calls.to_router, router.address, router.url)
        yield router


async def shared_prompt(figures):
    """A prompt of 4,096 tokens with n=64 and experts of 61 layers x 8, on a real worker with a narrow model."""
    from tests.support.models import tiny_model  # it imports torch

    shape = {"num_hidden_layers": LAYERS, "num_experts": 2 * EXPERTS, "num_experts_per_tok": EXPERTS}
    narrow = {"hidden_size": 8, "moe_intermediate_size": 4, "num_attention_heads": 1, "num_key_value_heads": 1}
    with ExitStack() as stack:
        model = tiny_model(stack.enter_context(tempfile.TemporaryDirectory()), "qwen3_moe", **shape, **narrow)
        worker = stack.enter_context(process("worker", "--model", model, "--threads", 1))
        router = stack.enter_context(_router(f"grpc://{worker.address}"))
        calls = (small_calls.without_the_model, router.address)
        with figures.measuring("shared_prompt", calls, router=router, worker=worker):
            async with grpc.aio.insecure_channel(router.address) as channel:
                options = {"n": 64, "sampling": {"max_tokens": 2}, "outputs": {"routed_experts": True}}
                reason, size = await outcome(generate(channel, [[5] * 4096], **options))
        assert (reason, size > 64 * 4096 * LAYERS * EXPERTS * 4) == ("OK", True), reason


async def wide_update(figures):
    """An update of 16 MB, streamed to 50 workers. One more figure is how far the router's memory grows."""
    weights = {f"layers.{layer}.weight": np.ones((1000, 1000), np.float32) for layer in range(4)}
    with stand_in("paced_worker", 50) as workers, _router(*workers.url.split()) as router:
        async with AsyncClient(router.address) as client:
            with figures.measuring("wide_update", router.small_calls, router=router):
                before = _peak_mb(router.process.pid)
                await client.update_weights(weights, version="1")
            assert [worker.weight_version for worker in await client.workers()] == ["1"] * 50
        figures["wide_update_router_growth"] = Comparison("MB", [_peak_mb(router.process.pid) - before])


async def stalled_telemetry_readers(figures):
    """100 callers ask for a series of 64 MiB, and read none of it for 8 seconds."""
    rows = np.random.default_rng(0).random((1, 16_384, 1024), np.float32)
    with scratch() as folder, process("telemetry", "--data-dir", folder) as service:
        with closing(Sender(service.address)) as sender:
            large, small = send(sender, rows), send(sender, rows[:, :1])
            sender.flush()
        request = ReadRequest(request_id=large, hook=HOOK, layer=0).SerializeToString()
        calls = (small_calls.to_telemetry, service.address, small)
        with figures.measuring("stalled_telemetry_readers", calls, telemetry=service):
            async with grpc.aio.insecure_channel(service.address, NO_READ_AHEAD) as channel:
                unread = [channel.unary_stream("/rolltap.v1.TelemetryService/Read")(request) for _ in range(100)]
                await asyncio.sleep(8)
                for call in unread:
                    call.cancel()


async def _run(figures, wanted):
    if loads := [load for load in LOADS if wanted(load)]:
        with stand_in("paced_worker") as worker, _router(worker.url) as router:
            for load in loads:
                with figures.measuring(load.__name__, router.small_calls, router=router):
                    await load(router)
    for load in filter(wanted, (shared_prompt, wide_update, stalled_telemetry_readers)):
        await load(figures)


def run(rounds=None):
    """There is one round, since each figure is a worst case."""
    uvloop.run(_run(figures := Figures(), lambda load: True))
    return dict(figures)


if __name__ == "__main__":
    names, figures = sys.argv[1:], Figures()
    try:
        uvloop.run(_run(figures, lambda load: not names or load.__name__ in names))
    finally:
        for name, figure in figures.items():
            print(describe(name, figure))
