"""A child process's output is read for as long as the child runs."""

import signal
import sys

import pytest

from rolltap.cli.children import Child, ChildFailed

READY = "print('rolltap worker is ready on 127.0.0.1:1', flush=True)"
# Far more than a pipe holds, in one line that is not UTF-8.
TALK = r"sys.stdout.buffer.write(b'\xff' * 1_000_000 + b'\n'); sys.stdout.flush()"
SAID = b"\xff" * 1_000_000 + b"\n"
WAIT = "signal.pause()"


class Script(Child):
    def __init__(self, *statements, stderr=None):
        super().__init__("worker", ["; ".join(["import os, signal, sys", *statements])], stderr=stderr)

    def _program(self):
        return [sys.executable, "-c"]


def test_a_talkative_child_never_blocks_and_its_output_is_passed_on(tmp_path):
    with (tmp_path / "log").open("w") as log:
        child = Script(TALK, READY, TALK, "print('last', end='')", stderr=log)
    assert child.wait_until_ready() == "127.0.0.1:1"
    assert child.process.wait() == 0
    child.stop()
    assert (tmp_path / "log").read_bytes() == SAID * 2 + b"last"


def test_output_goes_to_standard_error_by_default(capfd):
    child = Script(READY, "print('hello')")
    assert child.process.wait() == 0
    child.stop()
    assert tuple(capfd.readouterr()) == ("", "hello\n")


def test_a_log_that_cannot_be_written_does_not_stop_the_child(tmp_path):
    (tmp_path / "log").touch()
    with (tmp_path / "log").open() as read_only:
        child = Script(TALK, READY, TALK, stderr=read_only)
    assert (child.wait_until_ready(), child.process.wait()) == ("127.0.0.1:1", 0)
    child.stop()


def test_a_child_that_ends_before_it_is_ready_is_reported():
    child = Script("sys.exit(3)")
    with pytest.raises(ChildFailed, match="the worker ended with status 3"):
        child.wait_until_ready()
    child.stop()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_the_child_stops_if_the_thread_that_reads_it_dies(monkeypatch):
    monkeypatch.setattr(Script, "_take", lambda *_: 1 / 0)
    child = Script(READY, WAIT)
    with pytest.raises(ChildFailed, match=f"status {-signal.SIGTERM}"):
        child.wait_until_ready()
    child.stop()


def test_a_service_stops_if_the_thread_that_watches_its_parent_dies():
    child = Script("from rolltap.cli.running import watch_parent", "sys.stdin = None", "watch_parent()", WAIT)
    assert child.process.wait() == -signal.SIGTERM
    child.stop()
