"""Times small calls from a process of their own, so that the client of a heavy load does not delay them."""

import multiprocessing
import time
from contextlib import contextmanager

import httpx2

from rolltap.client import Client, TelemetryClient
from tests.benchmarks.ingest import HOOK

_PAUSE_SECONDS = 0.02


def to_router(address, url):
    """One token over gRPC, and one over HTTP chat."""
    client, http = Client(address, retry_seconds=0), httpx2.Client(base_url=url, trust_env=False, timeout=120)
    chat = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    return [
        lambda: client.generate([[5]], max_tokens=1),
        client.workers,
        lambda: http.post("/v1/chat/completions", json=chat).raise_for_status(),
    ]


def without_the_model(address):
    """A call that the router answers alone, for a load in which a real model's step takes longer than the goal."""
    return [Client(address, retry_seconds=0).workers]


def to_telemetry(address, request_id):
    """A read of one row."""
    client = TelemetryClient(address, retry_seconds=0)
    return [lambda: client.read(request_id, HOOK, 0, start=0, end=1)]


@contextmanager
def timing(make_calls, *arguments):
    """Repeats the calls during the block. Yields a list that then holds their seconds. Raises if any call failed."""
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe()
    process = context.Process(target=_repeat, args=(theirs, make_calls, arguments))
    process.start()
    theirs.close()
    try:
        ours.recv()
        yield (seconds := [])
        ours.send("stop")
        seconds += ours.recv()
    except (EOFError, ConnectionError):
        raise RuntimeError("a small call failed") from None
    finally:
        process.kill()
        process.join()


def _repeat(pipe, make_calls, arguments):
    calls, seconds = make_calls(*arguments), []
    for call in calls:
        call()
    pipe.send("ready")
    while not seconds or not pipe.poll(_PAUSE_SECONDS):
        for call in calls:
            began = time.perf_counter()
            call()
            seconds.append(time.perf_counter() - began)
    pipe.send(seconds)
