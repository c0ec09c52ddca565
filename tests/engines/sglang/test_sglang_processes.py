"""The life of SGLang's processes under `rolltap worker`."""

import os
import re
import subprocess

import grpc
import psutil

from tests.engines.processes import environment, needs, program, running
from tests.engines.workers import ready_address
from tests.support.models import tiny_model
from tests.support.services import eventually
from tests.worker.backends.driver import Driver
from tests.worker.harness import FAMILIES, prompt, submission

pytestmark = needs("sglang")


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def refusal(model, **variables):
    """Returns all that a worker prints which cannot start."""
    command = [program("sglang", "rolltap"), "worker", "--backend", "sglang", "--model", model, "--port", "0"]
    ended = subprocess.run(command, env=environment("sglang", **variables), capture_output=True, text=True, check=False)
    assert (ended.returncode, ended.stdout) == (1, "")
    return ended.stderr


def test_a_model_that_sglang_would_not_fill_gets_a_one_line_error(tmp_path):
    model = tiny_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"] | {"mlp_only_layers": [1]})
    assert re.fullmatch(r".*SGLang finds no weights for its model\.layers\.1\.mlp\.experts\..*\n", refusal(model))


def test_a_version_without_a_hook_point_gets_a_one_line_error(tiny_llama, tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").touch()
    printed = refusal(tiny_llama, PYTHONPATH=str(tmp_path))
    assert re.fullmatch(r".*sglang \S+ has no sglang\.srt\..*: install sglang==1\.0\.1\n", printed)


def test_a_worker_is_quiet_and_private_and_leaves_nothing_when_killed(tmp_path):
    # SGLang alone would leave this model's tied head unset.
    model = tiny_model(
        tmp_path / "model", "qwen3_moe", **FAMILIES["qwen3_moe"] | {"mlp_only_layers": [], "tie_word_embeddings": True}
    )
    command = ["rolltap", "worker", "--backend", "sglang", "--model", model, "--port", 0, "--kv-cache-mb", 1]
    with running("sglang", command, tmp_path / "log") as worker:
        with grpc.insecure_channel(ready_address(worker)) as channel:
            driver = Driver(channel, model, None)
            driver.check(driver.submit(submission(prompt(20), max_tokens=4)))
            driver.call.requests.put(None)
        children = psutil.Process(worker.process.pid).children(recursive=True)
        assert len(children) >= 2  # the launcher and the rank
        assert {each.laddr.ip for child in children for each in child.net_connections()} <= {"127.0.0.1", "::1"}
        # Ctrl-C goes to a whole process group, and the worker needs the engine to drain.
        assert worker.process.pid not in {os.getpgid(child.pid) for child in children}

        worker.process.kill()
        eventually(lambda: not any(map(is_running, children)))
        assert all("rolltap" in line for line in worker.output().splitlines()), worker.output()
