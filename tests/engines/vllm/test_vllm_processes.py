"""The life of vLLM's processes under `rolltap worker`."""

import re

from tests.engines.lifetimes import assert_private_and_killable, refusal
from tests.engines.processes import needs, running

pytestmark = needs("vllm")


def test_a_version_without_a_hook_point_gets_a_one_line_error(tiny_llama, tmp_path):
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm" / "__init__.py").touch()
    printed = refusal("vllm", tiny_llama, PYTHONPATH=str(tmp_path))
    assert re.fullmatch(r".*vllm \S+ has no vllm\.v1\..*: install vllm==0\.36\.0\n", printed)


def test_a_worker_on_two_ranks_is_quiet_and_private_and_leaves_nothing_when_killed(tiny_llama, tmp_path):
    command = ["rolltap", "worker", "--backend", "vllm", "--model", tiny_llama, "--port", 0, "--kv-cache-mb", 1]
    with running("vllm", [*command, "--backend-option", "tensor_parallel_size=2"], tmp_path / "log") as worker:
        assert_private_and_killable(worker, tiny_llama, ranks=2)
