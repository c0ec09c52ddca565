import tomllib
from importlib.metadata import requires, version
from pathlib import Path

from packaging.requirements import Requirement


def test_this_venvs_versions_suit_both_verl_and_the_tap_extra():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    ours = [Requirement(each) for each in project["dependencies"] + project["optional-dependencies"]["tap"]]
    names = {each.name for each in ours}
    verls = [each for each in map(Requirement, requires("verl")) if each.name in names and not each.marker]
    assert "transformers" in {each.name for each in verls}
    assert [each for each in ours + verls if version(each.name) not in each.specifier] == []
