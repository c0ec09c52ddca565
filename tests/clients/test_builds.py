import pytest

from tests.clients.toolchains import HERE, ROOT

pytestmark = pytest.mark.clients


def test_go_is_formatted_and_vetted(go):
    assert go.run("gofmt", "-d", ".", HERE) == ""
    assert go.run("go", "vet", "./...") == ""


def test_go_unit_tests(go):
    assert "ok  \trolltap/tensor" in go.run("go", "test", "./...")


def test_typescript_unit_tests(typescript):
    assert "floats at an odd address" in typescript.run("npm", "test")


def test_the_lock_file_works_with_any_registry():
    assert '"resolved"' not in (ROOT / "clients/typescript/package-lock.json").read_text()
