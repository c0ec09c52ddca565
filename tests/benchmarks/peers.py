"""Starts the processes that stand beside the shipped services in a benchmark. All listen on loopback."""

import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

ROOT = Path(__file__).parents[2]
SMG = ROOT / "build/peers/bin/smg"
# Named here because tests.support.models imports torch.
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCAB_SIZE, EOS = 49152, 2


@contextmanager
def _running(command, **options):
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, **options) as child:
        try:
            yield child
        finally:
            child.kill()


@contextmanager
def stand_in(module, *arguments):
    """Runs a module of this package that prints its URL and then serves. Yields its process, with `url`."""
    command = [sys.executable, "-m", f"tests.benchmarks.{module}", *arguments]
    with _running(command, stdout=subprocess.PIPE, text=True) as child:
        child.url = child.stdout.readline().strip()
        if not child.url:
            raise RuntimeError(f"{module} did not start")
        yield child


@contextmanager
def smg(worker_url):
    """Runs the gateway `smg` in front of an HTTP worker. Yields its process, with `url`."""
    port, metrics_port = _free_ports(2)
    command = [
        *(SMG, "launch", "--host", "127.0.0.1", "--port", port),
        *("--prometheus-host", "127.0.0.1", "--prometheus-port", metrics_port),
        *("--worker-urls", worker_url, "--policy", "round_robin", "--disable-tokenizer-autoload"),
        *("--log-level", "warn"),  # by default it spends time on two lines for each request
    ]
    with _running(command, stdout=subprocess.DEVNULL) as child:
        child.url = f"http://127.0.0.1:{port}"
        deadline = time.monotonic() + 60
        while not _answers(f"{child.url}/readiness"):
            if child.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError("smg did not become ready")
            time.sleep(0.05)
        yield child


def _answers(url):
    with suppress(OSError), urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url, timeout=1):
        return True
    return False


def _free_ports(count):
    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
    ports = [each.getsockname()[1] for each in sockets]
    for each in sockets:
        each.close()
    return ports
