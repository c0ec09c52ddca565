"""Seconds until each page of `rolltap ui` is drawn in Chromium, with a million rollouts in one run. The goal is 1.

run_pages_data.py fills the embedded store, and the clock starts once its merges have ended. A second run, of 20 steps,
is there to overlay. The shaded group and the request are of 8 rollouts of 512 tokens, with their readouts' series. A
round loads every page once, from the start of navigation until its content is painted, and the UI caches no answer.
Beside each figure are the CPU seconds that the telemetry service and the UI took for it.
"""

import shutil
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from playwright.sync_api import sync_playwright

from rolltap.client import TelemetryClient
from rolltap.web.addresses import link
from tests.benchmarks.measure import Comparison, cpu_seconds
from tests.benchmarks.run_pages_data import NEEDLE, RUN, fill
from tests.support.services import process
from tests.web.runs import Writer

ROLLOUTS = 1_000_000
PAINTED = "() => new Promise((done) => requestAnimationFrame(() => setTimeout(done)))"


def pages(telemetry, steps):
    """Each page's address, and a selector that it has only if it shows its content."""
    writer, middle = Writer(telemetry), {"run": RUN, "step": steps // 2}
    readouts = {"entropy": range(512), "hack": range(-256, 256)}
    for index in range(8):
        stored = writer.add(middle | {"group": "shaded"}, "word" * 128, {"reward": index}, readouts=readouts)
    for step in range(20):
        writer.add({"run": "short", "step": step}, "word", {"reward": step / 20})
    writer.send()
    with TelemetryClient(telemetry) as store:
        [(session,)] = store.sql("SELECT max(session_id) FROM rollouts WHERE step = {step:Int64}", {"step": steps // 2})
    return {
        "runs": ("/", "tbody tr"),
        "curves": (link("/run", run=RUN), ".chart canvas"),
        "overlay": (link("/run", run=[RUN, "short"]), ".chart canvas"),
        "step": (link("/step", **middle), "tbody tr"),
        "group": (link("/group", **middle, id="shaded"), "article"),
        "shaded_group": (link("/group", **middle, id="shaded", shade="readout:hack"), ".warm8"),
        "session": (link("/session", id=session), "article"),
        "request": (link("/request", id=stored.id), ".token"),
        "latest": ("/search", "tbody tr"),
        "sorted": (link("/search", run=RUN, sort="max:hack"), "tbody tr"),
        "high_and_high": (link("/search", run=RUN, high=["score:reward", "max:hack"], sort="max:hack"), "tbody tr"),
        "text_search": (link("/search", run=RUN, q=NEEDLE.lower()), "mark"),
    }


def await_idle(pid):
    while True:
        before = cpu_seconds(pid)
        time.sleep(3)
        if cpu_seconds(pid) - before < 0.3:
            return


def run(rounds=5):
    with tempfile.TemporaryDirectory() as folder:
        steps = fill(Path(folder), ROLLOUTS)
        with process("telemetry", "--data-dir", folder) as store:
            return measure(store, pages(store.address, steps), rounds)


def measure(store, addresses, rounds):
    with ExitStack() as stack:
        ui = stack.enter_context(process("ui", "--telemetry", store.address))
        chromium = stack.enter_context(sync_playwright()).chromium
        browser = chromium.launch(executable_path=shutil.which("chromium"), args=["--disable-gpu"])
        page = browser.new_page(viewport={"width": 1440, "height": 900}, base_url=f"http://{ui.address}")
        page.goto("/health")  # starts the browser's processes
        await_idle(store.process.pid)

        def cpu():
            return cpu_seconds(store.process.pid) + cpu_seconds(ui.process.pid)

        figures = {}
        for _ in range(rounds):
            for name, (address, content) in addresses.items():
                before, began = cpu(), time.perf_counter()
                page.goto(address)
                page.wait_for_function("(content) => !!document.querySelector(content)", arg=content)
                page.evaluate(PAINTED)
                took = time.perf_counter() - began
                figures.setdefault(f"page_{name}", Comparison("s", [], most=1)).ours.append(took)
                figures.setdefault(f"page_{name}_cpu", Comparison("CPU s", [])).ours.append(cpu() - before)
        return figures
