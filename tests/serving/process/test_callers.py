"""Callers take turns."""

import asyncio
import contextvars

from rolltap.serving.process.callers import FairQueue, FairSlots, caller
from rolltap.serving.rpc.bursts import FREE_CALLS, Bursts


def as_caller(name):
    context = contextvars.copy_context()
    context.run(caller.set, name)
    return context


def test_each_callers_items_keep_their_order_and_a_served_caller_goes_last():
    queue = FairQueue()
    for item in ("a1", "a2", "a3", "b1", "c1", "c2"):
        as_caller(item[0]).run(queue.add, item)
    assert list(queue) == ["a1", "b1", "c1", "a2", "c2", "a3"]
    assert (queue.remove("a1"), queue.remove("a1"), len(queue)) == (True, False, 5)
    assert list(queue) == ["b1", "c1", "a2", "c2", "a3"]


async def test_a_slot_goes_to_the_next_caller_and_a_cancelled_waiter_loses_none():
    slots, order, release = FairSlots(1), [], asyncio.Event()

    async def use(name):
        async with slots.held():
            order.append(name)
            await release.wait()

    names = ("a1", "a2", "a3", "a4", "b1", "c1")
    tasks = {name: asyncio.create_task(use(name), context=as_caller(name[0])) for name in names}
    await asyncio.sleep(0)
    assert order == ["a1"]
    tasks.pop("c1").cancel()
    release.set()
    await asyncio.gather(*tasks.values())
    await use("d1")
    assert order == ["a1", "a2", "b1", "a3", "a4", "d1"]


async def test_a_burst_starts_in_order_and_after_another_callers_later_call():
    bursts, started = Bursts(), []

    async def call(name, index):
        await bursts.let_in(name)
        started.append((name, index))

    burst = [("a", index) for index in range(3 * FREE_CALLS)]
    await asyncio.gather(*(call(*each) for each in [*burst, ("b", 0)]))
    assert started == [*burst[:FREE_CALLS], ("b", 0), *burst[FREE_CALLS:]]


async def test_a_steady_flow_of_calls_is_no_burst():
    bursts, calls = Bursts(), []
    for _ in range(3 * FREE_CALLS):
        calls.append(asyncio.create_task(bursts.let_in("a")))
        await asyncio.sleep(0.003)
    assert sum(not call.done() for call in calls) <= 1
