"""What the Dockerfile installs. No image is built: pip runs in a venv that stands for an engine's image."""

import os
import re
import sys
import tomllib
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.deploy.cluster import CHART, ROOT, RefusedError, output

pytestmark = pytest.mark.deploy

DOCKERFILE = (ROOT / "deploy/Dockerfile").read_text()


def pins(file):
    return dict(re.findall(r"^([\w-]+)==(\S+)$", (ROOT / file).read_text(), re.M))


def requirements(extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    lines = project["dependencies"] + [line for extra in extras for line in project["optional-dependencies"][extra]]
    for each in map(Requirement, lines):
        yield from requirements(each.extras) if each.name == "rolltap" else [each]


def test_every_requirement_of_the_images_has_a_pin_that_fits():
    pinned = pins("deploy/pins.txt")
    extras = {extra for listed in re.findall(r"\.whl\)\[(.+)\]", DOCKERFILE) for extra in listed.split(",")}
    assert extras >= {"router", "telemetry", "ui", "worker"}
    for each in requirements(extras):
        pin = pinned.get(canonicalize_name(each.name))
        assert pin and pin in each.specifier, f"{each}: run `make pins`"
    assert pins("constraints.txt").items() <= pinned.items()


@pytest.mark.parametrize("engine", ["vllm", "sglang"])
def test_the_engines_images_are_of_the_tested_releases(engine):
    tested = pins(f"tests/engines/cpu/{engine}/no-deps.txt")[engine]
    repository, tag = re.search(rf"^ARG {engine.upper()}=(.+):(.+)$", DOCKERFILE, re.M).groups()
    assert tag == f"v{tested}"
    assert f"{{ repository: {repository}, tag: {tag} }}" in (CHART / "values.yaml").read_text()


def wheel(folder, name, version, *requires):
    path, info = folder / f"{name}-{version}-py3-none-any.whl", f"{name}-{version}.dist-info"
    fields = ["Metadata-Version: 2.1", f"Name: {name}", f"Version: {version}"]
    fields += ["Provides-Extra: serving", "Provides-Extra: traces", *(f"Requires-Dist: {each}" for each in requires)]
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr(f"{info}/METADATA", "\n".join(fields))
        archive.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any")
        archive.writestr(f"{info}/RECORD", "")
    return path


def test_installing_beside_an_engine_replaces_nothing(tmp_path):
    python = tmp_path / "image/bin/python"
    output(sys.executable, "-m", "venv", tmp_path / "image")
    env = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path), "PIP_CONFIG_FILE": os.devnull}
    for version in "123":
        wheel(tmp_path, "held", version)
        wheel(tmp_path, "absent", version)
        wheel(tmp_path, "plugin", version, f"held>={version}")
    (tmp_path / "pins.txt").write_text("# pins\nabsent==2\nheld==2\nplugin==2\n")
    output(python, "-m", "pip", "install", "held==1", env=env)

    def install(*requires):
        package = wheel(tmp_path, "rolltap", "1", *requires)
        output(python, ROOT / "deploy/install_beside_engine.py", package, tmp_path / "pins.txt", env=env)

    with pytest.raises(RefusedError, match="ResolutionImpossible"):
        install("held>=2")
    install("held", "absent", "plugin; extra == 'serving'")
    found = output(python, "-m", "pip", "list", "--format=freeze", env=env).split()
    assert set(found) >= {"rolltap==1", "held==1", "absent==2", "plugin==1"}
