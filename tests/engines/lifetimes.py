"""Checks of how `rolltap worker` on a real engine starts and ends, for each engine's own tests."""

import os
import re
import subprocess
from pathlib import Path

import grpc
import psutil

from tests.engines.processes import environment, program
from tests.engines.workers import ready_address
from tests.support.services import eventually
from tests.worker.backends.driver import Driver
from tests.worker.harness import prompt, submission


def refusal(engine, model, **variables):
    """Returns all that a worker prints which cannot start."""
    command = [program(engine, "rolltap"), "worker", "--backend", engine, "--model", model, "--port", "0"]
    ended = subprocess.run(command, env=environment(engine, **variables), capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (1, "")
    return ended.stderr


def assert_private_and_killable(worker, model, ranks):
    """The worker serves `model` quietly and on loopback alone. Killing it ends every process of its engine."""
    with grpc.insecure_channel(ready_address(worker)) as channel:
        driver = Driver(channel, model, None)
        driver.check(driver.submit(submission(prompt(20), max_tokens=4)))
        driver.call.requests.put(None)
    children = psutil.Process(worker.process.pid).children(recursive=True)
    assert len(children) > ranks  # the launcher too
    assert {each.laddr.ip for child in children for each in child.net_connections()} <= {"127.0.0.1", "::1"}
    # Ctrl-C goes to a whole process group, and the worker needs the engine to drain.
    assert worker.process.pid not in {os.getpgid(child.pid) for child in children}

    sockets = [each.laddr for each in psutil.Process(worker.process.pid).net_connections("unix")]
    [folder] = {Path(path).parent for path in sockets if path.endswith("/passes")}

    worker.process.kill()
    eventually(lambda: not any(map(_is_running, children)))
    assert not folder.exists()  # after an update, it holds a copy of the weights
    assert all(re.match(r"rolltap |\S+ \S+ worker INFO ", line) for line in worker.output().splitlines())


def _is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False
