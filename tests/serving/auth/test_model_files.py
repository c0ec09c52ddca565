"""A model's files run no code unless asked to."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from typer.testing import CliRunner

from rolltap.cli.main import app
from rolltap.client import Capture, Client, InvalidRequestError
from rolltap.router.model.hf_config import describe_model
from rolltap.serving.model.tokenizer import load_tokenizer
from rolltap.serving.process.startup import StartupError
from rolltap.worker.backends.torch.model import load_model
from rolltap.worker.backends.torch.weights.folder import stage_folder
from tests.support.services import one_line_error, run_command, up

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
Path({marker!r}).touch()
class Config(LlamaConfig):
    model_type = "own"
class Model(LlamaForCausalLM):
    config_class = Config
class Tokenizer(PreTrainedTokenizerFast):
    pass
"""


def edit(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def folder(tiny_llama, tmp_path):
    return Path(shutil.copytree(tiny_llama, tmp_path / "model"))


@pytest.fixture
def marker(folder, tmp_path, monkeypatch):
    """Gives the folder code that makes this file."""
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    marker = tmp_path / "ran"
    (folder / "own.py").write_text(CODE.format(marker=str(marker)))
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit(folder / "config.json", model_type="own", auto_map=classes)
    tokenizers = {"AutoTokenizer": [None, "own.Tokenizer"]}
    edit(folder / "tokenizer_config.json", tokenizer_class="Tokenizer", auto_map=tokenizers)
    return marker


@pytest.mark.parametrize("named_by", ["default", "index", "config"])
def test_pickled_weights_never_load(folder, tiny_llama, named_by):
    weights = load_file(folder / "model.safetensors")
    name = "adapter_model.bin" if named_by == "config" else "pytorch_model.bin"
    torch.save(weights, folder / name)
    (folder / "model.safetensors").unlink()
    if named_by == "index":
        index = {"metadata": {}, "weight_map": dict.fromkeys(weights, name)}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    if named_by == "config":
        edit(folder / "config.json", transformers_weights=name)
    with pytest.raises(StartupError, match="safetensors"):
        load_model(str(folder), "cpu", "auto")
    with pytest.raises(InvalidRequestError, match="cannot load"):
        stage_folder(load_model(tiny_llama, "cpu", "auto"), str(folder))


@pytest.mark.parametrize("load", [lambda name, *trust: load_model(name, "cpu", "auto", *trust), describe_model])
def test_a_models_code_is_off_by_default(folder, marker, load):
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load(str(folder))
    assert not marker.exists()


def test_a_tokenizers_code_is_off_by_default(folder, marker):
    with pytest.raises(StartupError, match="--trust-remote-code"):
        load_tokenizer(str(folder))
    assert not marker.exists()


def test_only_a_model_that_the_operator_named_is_trusted():
    for command in (["router"], ["show", "some-request"]):
        assert "needs --model" in str(CliRunner().invoke(app, [*command, "--trust-remote-code"]).exception)


@pytest.mark.slow  # in processes, since transformers keeps the classes that it has loaded
def test_the_flag_turns_it_on(folder, marker, tmp_path):
    model = str(folder)
    assert "--trust-remote-code" in one_line_error(run_command("worker", "--model", model, "--port", 0))
    run_command("check-template", model)
    assert not marker.exists()
    run_command("check-template", model, "--trust-remote-code")
    marker.unlink()
    with up("--model", model, "--data-dir", tmp_path / "data", "--trust-remote-code") as stack:
        marker.unlink()
        with Client(stack.router) as client:
            [rollout] = client.generate(["fox"], max_tokens=3, capture=Capture(["resid_post"], [0]))
        for command in (["audit"], ["show", "-o", tmp_path / "page.html"]):
            command += [rollout.request_id, "--model", model, "--telemetry", stack.telemetry, "--wait", 60]
            run_command(*command)
            assert not marker.exists()
            assert run_command(*command, "--trust-remote-code").returncode == 0
            marker.unlink()
