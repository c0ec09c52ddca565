import asyncio
import subprocess
import sys
import threading
from contextlib import asynccontextmanager

import pytest

from rolltap._wire.errors import RolltapError
from rolltap.serving.process.startup import StartupError
from rolltap.serving.process.supervisor import stops_service, supervised
from rolltap.serving.process.tasks import Tasks


async def die():
    raise ZeroDivisionError


@supervised
@asynccontextmanager
async def serve(events, *, die_while_stopping=False):
    tasks = Tasks(stops_service("the chore"))
    try:
        yield tasks, stops_service("the thread")
    finally:
        if die_while_stopping:
            tasks.start(die())
        await asyncio.sleep(0.01)
        events.append("flushed")


def test_a_dead_task_stops_its_own_service_in_order(caplog):
    events = []

    async def main():
        async with serve([]):
            with pytest.raises(RolltapError, match="the chore failed with ZeroDivisionError"):
                async with serve(events) as (tasks, _):
                    tasks.start(die())
                    await asyncio.Event().wait()
            assert not asyncio.current_task().cancelling()

    asyncio.run(main())
    assert events == ["flushed"]
    assert [record.exc_info[0] for record in caplog.records if record.exc_info] == [ZeroDivisionError]


def test_a_thread_can_stop_the_service():
    async def main():
        async with serve([]) as (_, report):
            threading.Thread(target=report, args=[KeyError()]).start()
            await asyncio.Event().wait()

    with pytest.raises(RolltapError, match="the thread failed with KeyError"):
        asyncio.run(main())


def test_a_task_that_dies_during_the_stop_is_reported_after_the_flush():
    events = []

    async def main():
        async with serve(events, die_while_stopping=True):
            pass

    with pytest.raises(RolltapError, match="the chore failed"):
        asyncio.run(main())
    assert events == ["flushed"]


@pytest.mark.parametrize("raised", [StartupError, asyncio.CancelledError])
def test_other_exceptions_pass_through_unchanged(raised):
    async def main():
        async with serve([]):
            raise raised

    with pytest.raises(raised):
        asyncio.run(main())


def test_close_outlasts_a_swallowed_cancellation_and_reports_nothing():
    failures = []

    async def stubborn():
        try:
            await asyncio.Event().wait()
        except asyncio.CancelledError:
            await asyncio.Event().wait()

    async def main():
        tasks = Tasks(failures.append)
        task = tasks.start(stubborn())
        await asyncio.sleep(0)
        await tasks.close()
        assert task.cancelled()

    asyncio.run(main())
    assert not failures


@pytest.mark.slow
def test_the_process_exits_with_a_failure_and_logs_the_cause(tiny_llama, tmp_path):
    code = """
from rolltap.cli.main import main
from rolltap.router.store.durable import DurableStore
async def sweep(self):
    1 / 0
DurableStore.sweep = sweep
main()
"""
    flags = ["--model", str(tiny_llama), "--data-dir", str(tmp_path), "--port", "0", "--http-port", "0"]
    result = subprocess.run([sys.executable, "-c", code, "router", *flags], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1
    assert "in sweep" in result.stderr
    assert "tidies the session store failed with ZeroDivisionError" in result.stderr.splitlines()[-1]
