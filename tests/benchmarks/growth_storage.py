"""The telemetry service with ten times the stored rows.

Two services are filled through the shipped sender, with 2,000 and 20,000 requests of 4 layers and 4 tokens. Then, in
turns: reads of one series of a random request, first pages of the listing, and ingest.py's writes. Each does the same
work on both, so a ratio of 1 is a cost that stays flat, and 0.1 is one that grows with the store. Memory is the stored
rows for each MB of the service's peak, before those last writes.
"""

import random
import time
from contextlib import ExitStack, closing
from functools import partial

from rolltap._wire.sender import Sender
from rolltap.client import TelemetryClient
from tests.benchmarks.ingest import HOOK, ingest, real_activations, repeating, scratch, send
from tests.benchmarks.measure import Comparison, in_turns, peak_kb
from tests.support.services import process

REQUESTS, LAYERS, TOKENS = 2000, 4, 4
PAGE = 100
SECONDS = 1.5


class Filled:
    """A service that holds `requests` requests."""

    def __init__(self, stack, activations, requests):
        self.activations = activations
        self.child = stack.enter_context(process("telemetry", "--data-dir", stack.enter_context(scratch())))
        self.client = stack.enter_context(TelemetryClient(self.child.address))
        self.layers = activations[0, :LAYERS, :TOKENS]
        with closing(Sender(self.child.address)) as sender:
            self.request_ids = [send(sender, self.layers) for _ in range(requests)]
            sender.flush()

    def reads(self):
        def read(request_id):
            assert self.client.read(request_id, HOOK, 1).tobytes() == self.layers[1].tobytes()

        return per_second(read, random.sample(self.request_ids, 1000))

    def listings(self):
        def first_page(limit):
            assert len(list(self.client.requests(limit=limit))) == limit

        return per_second(first_page, [PAGE])

    def writes(self):
        return ingest(self.child.address, self.activations, SECONDS)

    def rows_per_mb(self):
        return len(self.request_ids) * LAYERS / (peak_kb(self.child.process.pid) / 1000)


def per_second(call, arguments):
    began = time.perf_counter()
    return len([call(argument) for argument in repeating(arguments, SECONDS)]) / (time.perf_counter() - began)


def run(rounds=3):
    activations = real_activations()
    with ExitStack() as stack:
        stores = {times: Filled(stack, activations, times * REQUESTS) for times in (10, 1)}

        def compare(measure, unit, warm_up=True):
            rates = in_turns({times: partial(measure, store) for times, store in stores.items()}, rounds, warm_up)
            return Comparison(unit, rates[10], rates[1])

        return {
            "read_at_10x_rows": compare(Filled.reads, "reads/s"),
            "listing_at_10x_rows": compare(Filled.listings, "pages/s"),
            "memory_at_10x_rows": compare(Filled.rows_per_mb, "rows/MB"),
            "ingest_at_10x_rows": compare(Filled.writes, "MB/s", warm_up=False),
        }
