"""`make check-breaking`, on edited copies of the protos."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.clients.toolchains import ROOT, attempt

pytestmark = pytest.mark.clients


@pytest.fixture
def make(tmp_path):
    shutil.copytree(ROOT / "protos", tmp_path / "protos")
    flags = ["--file", ROOT / "Makefile", "--assume-old", ".venv/ready", f"BIN={Path(sys.executable).parent}"]
    return lambda target: attempt("make", *flags, target, cwd=tmp_path)


def edit(folder, name, old, new):
    path = folder / f"protos/rolltap/v1/{name}.proto"
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new", "complaint"),
    [
        ("tensor", "bytes data = 3", "bytes data = 30", "was deleted"),
        ("tensor", "repeated int64 shape", "repeated double shape", "changed type"),
        ("session_store", "bytes loose_key = 6;", "", "was deleted"),
        # These keep the wire format, and break generated code.
        ("tensor", "bytes data = 3", "bytes payload = 3", "changed name"),
        ("generation", "TokenIds", "Tokens", "was deleted"),
    ],
)
def test_a_breaking_edit_fails_until_a_release(make, tmp_path, name, old, new, complaint):
    edit(tmp_path, name, old, new)
    refused = make("check-breaking")
    assert refused.returncode != 0
    assert complaint in refused.stdout
    assert make("release-protos").returncode == make("check-breaking").returncode == 0


def test_a_new_field_passes(make, tmp_path):
    edit(tmp_path, "tensor", "bytes data = 3;", "bytes data = 3;\n  string note = 1000;")
    assert make("check-breaking").returncode == 0
