import pytest

from rolltap.cli.flags.backend import parse_backend_options, ranks
from rolltap.serving.process.startup import StartupError
from rolltap.worker.config import WorkerConfig


def test_a_value_is_json_or_else_text():
    pairs = ["--tensor-parallel-size=2", "quantization=fp8", "eager=False", 'config={"a": "b=c"}', "empty="]
    options = parse_backend_options(pairs)
    assert options == {
        "tensor_parallel_size": 2,
        "quantization": "fp8",
        "eager": False,
        "config": {"a": "b=c"},
        "empty": "",
    }
    assert (ranks(options), ranks({"tp_size": 4}), ranks({})) == (2, 4, 1)


@pytest.mark.parametrize(
    ("pairs", "problem"),
    [
        (["enforce_eager"], "takes KEY=VALUE"),
        (["=2"], "takes KEY=VALUE"),
        (["tp_size=2", "tp-size=4"], "tp_size is given twice"),
        (["config={'a': 1}"], "config is not valid JSON"),
    ],
)
def test_a_malformed_option_is_named(pairs, problem):
    with pytest.raises(StartupError, match=problem):
        parse_backend_options(pairs)


def test_the_torch_backend_refuses_an_engines_option():
    with pytest.raises(StartupError, match="add --backend vllm or sglang"):
        WorkerConfig("model", backend_options={"tp_size": 2})


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_a_revision_that_only_the_engine_would_load_is_refused(backend):
    with pytest.raises(StartupError, match="revision is refused"):
        WorkerConfig("model", backend=backend, backend_options={"revision": "step-1000"})
