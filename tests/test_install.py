"""The package as a user gets it: in a venv of its own, outside the checkout."""

import json
import re
import shutil
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import pytest

from tests.support.services import one_line_error, up

pytestmark = [pytest.mark.install, pytest.mark.timeout(1800)]

ROOT = Path(__file__).parents[1]

CLIENT_JOB = """
import importlib.util, sys
from rolltap.client import Capture, Client, TelemetryClient

assert not any(map(importlib.util.find_spec, ["torch", "transformers", "chdb", "clickhouse_connect"]))
with Client(sys.argv[1]) as client, TelemetryClient(sys.argv[2]) as store:
    [r] = client.generate([[1, 2, 3]], max_tokens=4, ignore_eos=True, top_logprobs=128, capture=Capture(["resid_post"]))
    print(r.top_logprobs.shape, store.read(r.request_id, "resid_post", layer=1, wait=60).shape)
"""


class Venv:
    def __init__(self, folder):
        self.folder = folder
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)

    def run(self, program, *arguments):
        command = [self.folder / "bin" / program, *arguments]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def output(self, program, *arguments):
        result = self.run(program, *arguments)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    def install(self, *requirements):
        self.output("pip", "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *requirements)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, ROOT], check=True)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def full_venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("full")
    yield Venv(folder)
    shutil.rmtree(folder)  # it holds torch


def test_the_bare_install_works_on_the_lowest_versions(wheel, tiny_llama, tmp_path):
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    venv = Venv(tmp_path / "venv")
    venv.install(wheel, *(requirement.replace(">=", "==") + ".*" for requirement in dependencies))
    with up("--model", tiny_llama, "--data-dir", tmp_path) as services:
        assert venv.output("python", "-c", CLIENT_JOB, services.router, services.telemetry) == "(4, 128) (6, 32)\n"

    for extra, arguments in {
        "all": ["up", "--model=m"],
        "worker": ["worker", "--model=m"],
        "router": ["router", "--worker=grpc://127.0.0.1:1"],
        "telemetry": ["telemetry"],
    }.items():
        assert f"pip install '.[{extra}]'" in one_line_error(venv.run("rolltap", *arguments, "--port=0"))


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_installed_package_runs_the_demo(full_venv, wheel, source):
    full_venv.output("pip", "uninstall", "--yes", "rolltap")
    url = wheel.as_uri() if source == "wheel" else f"git+file://localhost{ROOT}"  # older pips need the host
    full_venv.install(f"rolltap[all] @ {url}")
    installed = full_venv.output("python", "-c", "import rolltap.cli; print(rolltap.cli.__file__)")
    assert installed.startswith(str(full_venv.folder))

    printed = full_venv.output("python", shutil.copy(ROOT / "clients/examples/demo.py", full_venv.folder))
    assert len(re.findall(r"layer 11: \[\d+, 576\]", printed)) == 8
    assert "rolltap ui --data-dir rolltap-demo\n" in printed


def test_the_wheel_has_every_file_of_the_pages(wheel):
    folders = [ROOT / "services/rolltap" / name for name in ("web/assets", "web/templates", "page/assets")]
    files = {str(path.relative_to(ROOT / "services")) for each in folders for path in each.rglob("*") if path.is_file()}
    assert "rolltap/web/assets/vendor/uplot/LICENSE" in files
    assert files <= set(zipfile.ZipFile(wheel).namelist())


def test_the_installed_wheel_runs_each_command(full_venv, wheel, tiny_llama, tmp_path):
    full_venv.output("pip", "uninstall", "--yes", "rolltap")
    full_venv.install(f"rolltap[all] @ {wheel.as_uri()}")
    with up("--model", tiny_llama, "--data-dir", tmp_path / "data") as services:

        def rolltap(*arguments):
            return full_venv.output("rolltap", *arguments, f"--telemetry={services.telemetry}")

        (prompts := tmp_path / "prompts.jsonl").write_text("[1, 2, 3]\n")
        flags = f"--router={services.router} --max-tokens=4 --ignore-eos --capture=resid_post --layers=1".split()
        request_id = json.loads(full_venv.output("rolltap", "generate", "--file", prompts, *flags))["request_id"]

        report, page = tmp_path / "audit.json", tmp_path / "page.html"
        report.write_text(rolltap("audit", request_id, "--model", tiny_llama, "--wait=60", "--json"))
        audit = json.loads(report.read_text())
        assert audit["clean"] and [each["hook"] for each in audit["comparisons"]] == ["resid_post", "logprobs"]

        rolltap("show", request_id, "--audit", report, "--output", page)
        assert audit["verdict"] in page.read_text()
        assert json.loads(rolltap("requests", "--json"))["request_id"] == request_id
        assert rolltap("sql", "SELECT count() AS n FROM norms", "--format=csv").split() == ["n", "6"]
        for form in ("safetensors", "parquet"):
            assert "float32 [6, 32]" in rolltap("export", request_id, "--format", form, "--output", tmp_path / form)
