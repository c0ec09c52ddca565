"""A real router and telemetry service, whose peak memory each test checks.

The cap is on resident memory. RLIMIT_DATA would also count what ClickHouse and the allocators reserve and never touch.
"""

import re
import sys
import threading
from contextlib import contextmanager
from pathlib import Path

import pytest

from rolltap._wire.channels import MIB
from tests.support.canned import CannedWorker
from tests.support.services import in_process, process
from tests.support.templates import template_path

CAP_MIB = 1024  # beyond what a service held before the call


def resident_mib(child, which):
    found = re.search(rf"{which}:\s+(\d+) kB", Path(f"/proc/{child.process.pid}/status").read_text())
    return int(found[1]) * 1024 // MIB if found else 0


@contextmanager
def capped(child):
    """Kills a service that passes the cap, as a container's limit would."""
    Path(f"/proc/{child.process.pid}/clear_refs").write_text("5")  # restarts the peak
    before, done = resident_mib(child, "VmRSS"), threading.Event()
    assert before > 0, "the service's memory cannot be read, so the cap would check nothing"
    peak = before

    def watch():
        nonlocal peak
        ending = False
        while not ending and peak - before <= CAP_MIB:
            ending = done.wait(0.02)
            peak = max(peak, resident_mib(child, "VmHWM"))
        if peak - before > CAP_MIB:
            child.process.kill()

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()
        print(f"the {child.name} grew by {peak - before} MiB")
        assert peak - before <= CAP_MIB


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    if sys.platform != "linux":
        pytest.skip("peak memory is read from /proc")
    with process("telemetry", "--data-dir", tmp_path_factory.mktemp("store"), "--max-query-memory-mb", 256) as child:
        yield child


@pytest.fixture(scope="module")
def router(tiny_llama, store, tmp_path_factory):
    flags = ["--http-port", 0, "--data-dir", tmp_path_factory.mktemp("router"), "--telemetry", store.address]
    flags += ["--chat-template", template_path("qwen3")]
    worker = CannedWorker(tiny_llama, context_length=32_768, hooks=["resid_post"], score=True)
    with in_process(worker.listening()), process("router", "--worker", worker.url, *flags) as child:
        child.http = child.addresses["http"]
        yield child
