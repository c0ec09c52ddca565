"""Who gets a full budget's memory, who waits, and who is dropped."""

import asyncio

import pytest

from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError
from rolltap.serving.process import memory_budget
from rolltap.serving.process.memory_budget import MemoryBudget


async def waiting(account, nbytes):
    task = asyncio.create_task(account.reserve(nbytes))
    await asyncio.sleep(0)
    assert not task.done()
    return task


async def test_large_calls_wait_in_order_and_small_calls_pass_them():
    budget = MemoryBudget(100)
    first, second, third, small = (budget.account() for _ in range(4))
    await first.reserve(50 * MIB)
    tasks = [await waiting(second, 40 * MIB), await waiting(third, 2 * MIB)]
    await small.reserve(MIB)
    assert (budget.used, budget.waiting) == (51 * MIB, 2)
    first.close()
    assert await asyncio.gather(*tasks) == [40 * MIB, 2 * MIB]
    assert (budget.used, budget.waiting, budget.refusals) == (43 * MIB, 0, 0)


async def test_a_wait_ends_in_overloaded(monkeypatch):
    monkeypatch.setattr(memory_budget, "WAIT_SECONDS", 0.01)
    budget = MemoryBudget(100)
    async with budget.reserved(50 * MIB):
        with pytest.raises(RolltapError, match="--memory-budget-mb") as caught:
            await budget.account().reserve(50 * MIB)
    assert (caught.value.reason, caught.value.retry_after) == ("OVERLOADED", 1)
    assert (budget.used, budget.waiting, budget.refusals) == (0, 0, 1)


@pytest.mark.parametrize("admitted", [False, True])
async def test_a_cancelled_wait_holds_nothing_and_blocks_nobody(admitted):
    budget = MemoryBudget(100)
    await (holder := budget.account()).reserve(50 * MIB)
    cancelled, behind = await waiting(budget.account(), 50 * MIB), await waiting(budget.account(), 2 * MIB)
    if admitted:
        holder.close()
    cancelled.cancel()
    await asyncio.wait([cancelled, behind])
    holder.close()
    assert (budget.used, budget.waiting) == (2 * MIB, 0)


async def test_calls_larger_than_the_budget_run_one_at_a_time():
    budget = MemoryBudget(100)
    async with budget.reserved(500 * MIB):
        second = await waiting(budget.account(), 500 * MIB)
    assert await second == 50 * MIB


async def test_a_stalled_call_is_dropped_only_when_another_needs_its_memory(monkeypatch):
    monkeypatch.setattr(memory_budget, "STALL_SECONDS", 0.01)
    budget, dropped = MemoryBudget(100), []
    stalled, busy = budget.account(dropped.append), budget.account(dropped.append)
    stalled.charge(30 * MIB)
    busy.charge(40 * MIB)
    with stalled.waiting_for_caller():
        await asyncio.sleep(0.03)
        assert not dropped
        await budget.account().reserve(30 * MIB)
    assert [failure.reason for failure in dropped] == ["SLOW_READER"]
    stalled.release(30 * MIB)  # the dropped call's own clean-up counts nothing twice
    assert (budget.used, busy.nbytes) == (70 * MIB, 40 * MIB)


async def test_an_overdraft_drops_the_largest_call_and_never_a_small_one():
    budget, dropped = MemoryBudget(100), []
    small, medium, large = (budget.account(dropped.append) for _ in range(3))
    large.charge(60 * MIB)
    medium.charge(40 * MIB)
    small.charge(MIB)
    assert ([failure.reason for failure in dropped], large.nbytes, budget.used) == (["OVERLOADED"], 0, 41 * MIB)
    budget.account().charge(200 * MIB)
    assert (len(dropped), medium.nbytes, small.nbytes) == (2, 0, MIB)


async def test_a_drop_frees_both_accounts_of_a_call_before_another_call_is_dropped():
    budget, dropped = MemoryBudget(100), []
    request, output, other = (budget.account(dropped.append) for _ in range(3))
    output.pair_with(request)
    for account, megabytes in ((request, 35), (output, 25), (other, 30), (budget.account(), 60)):
        account.charge(megabytes * MIB)
    assert (len(dropped), budget.refusals, other.nbytes, budget.used) == (2, 1, 30 * MIB, 90 * MIB)


async def test_memory_is_given_back_only_once_it_stays_free(monkeypatch):
    await asyncio.sleep(0.15)  # the budgets of earlier tests may still give memory back
    budget, used_when_given = MemoryBudget(16), []
    monkeypatch.setattr(memory_budget, "return_free_memory", lambda: used_when_given.append(budget.used))
    async with budget.reserved(8 * MIB):
        pass
    async with budget.reserved(8 * MIB):
        await asyncio.sleep(0.15)
    await asyncio.sleep(0.15)
    assert used_when_given == [0]
