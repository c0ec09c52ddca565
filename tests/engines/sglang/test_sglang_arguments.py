"""The arguments that the real SGLang gets from the worker's settings, and those that are refused."""

import json
import re
import subprocess
from pathlib import Path

import pytest

from tests.engines.processes import environment, needs, program

pytestmark = needs("sglang")

REFUSED = [
    ({"no_such_option": 1}, "SGLang has no argument no_such_option"),
    ({"tp_size": "two"}, "--tp-size.*invalid int value: 'two'"),
    ({"schedule_policy": "fastest"}, "--schedule-policy: invalid choice"),
    ({"enable_mixed_chunk": "yes"}, "enable_mixed_chunk takes true or false"),
    ({"speculative_algorithm": "NGRAM"}, "speculative_algorithm is refused"),
    ({"pipeline_parallel_size": 2}, "pipeline_parallel_size is refused"),
    ({"dp_size": 2}, "dp_size is refused"),
    ({"nnodes": 2}, "nnodes is refused"),
    ({"allow_auto_truncate": True}, "allow_auto_truncate is refused"),
    ({"lora_paths": ["adapter"]}, "lora_paths is refused"),
    ({"load_format": "pt"}, "load_format must be safetensors"),
    ({"model": "other"}, "model is refused: use --model"),
]
OPTIONS = {"tensor_parallel_size": 2, "enable_mixed_chunk": True, "sleep_on_idle": False, "pp_size": 1}
CASES = [
    {"max_running": 7, "max_step_tokens": 48},
    {"backend_options": {**OPTIONS, "chunked_prefill_size": 32, "json_model_override_args": {"rms_norm_eps": 0.5}}},
    {"device": "cuda:99"},
    *({"backend_options": options} for options, _ in REFUSED),
]


@pytest.fixture(scope="module")
def outcome(tiny_llama):
    """One process tries every case, since importing SGLang is slow."""
    cases = json.dumps([{"model": tiny_llama, **case} for case in CASES])
    command = [program("sglang", "python"), "-P", Path(__file__).with_name("print_arguments.py"), cases]
    output = subprocess.run(command, env=environment("sglang"), stdout=subprocess.PIPE, check=True).stdout
    return lambda case: json.loads(output.splitlines()[-1])[CASES.index(case)]


def test_the_workers_flags_reach_sglang_and_its_fast_paths_stay_on(outcome):
    expected = {
        "max_running_requests": 7,
        "chunked_prefill_size": 48,
        "dtype": "float32",
        "load_format": "safetensors",
        "disable_overlap_schedule": False,
        "disable_radix_cache": False,
    }
    assert expected.items() <= outcome(CASES[0]).items()


def test_options_override_flags_under_any_of_sglangs_spellings(outcome):
    arguments = outcome(CASES[1])
    expected = {"tp_size": 2, "enable_mixed_chunk": True, "sleep_on_idle": False, "chunked_prefill_size": 32}
    assert expected.items() <= arguments.items()
    assert json.loads(arguments["json_model_override_args"]) == {"rms_norm_eps": 0.5}


def test_a_device_that_is_not_there_is_refused(outcome):
    assert "no device 'cuda:99'" in outcome(CASES[2])


@pytest.mark.parametrize(("options", "refusal"), REFUSED, ids=[next(iter(options)) for options, _ in REFUSED])
def test_an_option_is_refused_by_name(outcome, options, refusal):
    assert re.search(refusal, outcome({"backend_options": options}))
