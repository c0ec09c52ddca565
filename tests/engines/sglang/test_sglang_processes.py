"""The life of SGLang's processes under `rolltap worker`."""

import re

from tests.engines.lifetimes import assert_private_and_killable, refusal
from tests.engines.processes import needs, running
from tests.support.models import tiny_model
from tests.worker.harness import FAMILIES

pytestmark = needs("sglang")


def test_a_model_that_sglang_would_not_fill_gets_a_one_line_error(tmp_path):
    model = tiny_model(tmp_path, "qwen3_moe", **FAMILIES["qwen3_moe"] | {"mlp_only_layers": [1]})
    assert re.fullmatch(
        r".*SGLang finds no weights for its model\.layers\.1\.mlp\.experts\..*\n", refusal("sglang", model)
    )


def test_a_version_without_a_hook_point_gets_a_one_line_error(tiny_llama, tmp_path):
    (tmp_path / "sglang").mkdir()
    (tmp_path / "sglang" / "__init__.py").touch()
    printed = refusal("sglang", tiny_llama, PYTHONPATH=str(tmp_path))
    assert re.fullmatch(r".*sglang \S+ has no sglang\.srt\..*: install sglang==1\.0\.1\n", printed)


def test_a_worker_is_quiet_and_private_and_leaves_nothing_when_killed(tmp_path):
    # SGLang alone would leave this model's tied head unset.
    model = tiny_model(
        tmp_path / "model", "qwen3_moe", **FAMILIES["qwen3_moe"] | {"mlp_only_layers": [], "tie_word_embeddings": True}
    )
    command = ["rolltap", "worker", "--backend", "sglang", "--model", model, "--port", 0, "--kv-cache-mb", 1]
    with running("sglang", command, tmp_path / "log") as worker:
        assert_private_and_killable(worker, model, ranks=1)
