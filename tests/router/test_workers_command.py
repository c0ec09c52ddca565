"""`rolltap workers`."""

from typer.testing import CliRunner

from rolltap.cli.main import app


def test_a_weight_version_cannot_act_on_the_terminal(canned, connect):
    worker = canned()
    worker.description.weight_version = "\x1b[2J"
    printed = CliRunner().invoke(app, ["workers", "--router", connect(worker).address]).stdout
    assert "\\x1b[2J" in printed
    assert "\x1b" not in printed
