"""One service's budget for the memory that its calls hold: requests, unread output and replies being built."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from dataclasses import dataclass
from typing import Self

from rolltap._wire.channels import MIB
from rolltap._wire.errors import RolltapError, error
from rolltap.serving.process.allocator import return_free_memory

# A reservation of up to this size does not queue behind larger ones, and may use the budget's last quarter.
SMALL_BYTES = MIB
# How long a call waits for memory before it fails with OVERLOADED.
WAIT_SECONDS = 30.0
# While calls wait for memory, a call whose caller has not read or sent anything for this long is dropped.
STALL_SECONDS = 3.0
UNLIMITED_MB = 1 << 30


class Account:
    """The memory that one call holds. Closing the account releases it all. Use it only on the event loop."""

    __slots__ = ("_budget", "_closed", "_partner", "nbytes", "on_drop", "stalled_since")

    def __init__(self, budget: "MemoryBudget", on_drop: Callable[[RolltapError], None] | None) -> None:
        self.nbytes = 0
        self.on_drop = on_drop
        # When the call began to wait for its caller to read or send, on time.monotonic(). None if it is not waiting.
        self.stalled_since: float | None = None
        self._budget = budget
        self._closed = False
        self._partner: Account | None = None

    async def reserve(self, nbytes: int, *, arrived: int = 0) -> int:
        """Waits until there is room for memory that the call is about to use, or raises OVERLOADED.

        Returns the bytes that were counted, to pass to `release`. That is at most half the budget, so a call that
        needs more than the whole budget still runs, but never beside another such call.

        `arrived` is the part of `nbytes` that is in memory already, such as a gRPC request. Waiting calls may hold an
        eighth of the budget in this way, and further calls are refused at once.
        """
        nbytes = min(nbytes, self._budget.limit // 2)
        await self._budget._wait_for_room(self, nbytes, arrived)
        return nbytes

    def charge(self, nbytes: int) -> None:
        """Counts memory that is already in use. If that overdraws the budget, the calls that hold most are dropped."""
        self._add(nbytes)
        if self._budget.used > self._budget.limit:
            self._budget._drop_largest()

    def release(self, nbytes: int) -> None:
        self._budget._peak = max(self._budget._peak, self._budget.used)
        self._add(-min(nbytes, self.nbytes))
        if self._budget.waiting:
            self._budget._admit()

    @contextmanager
    def waiting_for_caller(self) -> Iterator[None]:
        """Wrap a write to the caller, or a read from it, so that the call can be dropped if the caller stalls."""
        self.stalled_since = time.monotonic()
        try:
            yield
        finally:
            self.stalled_since = None

    def pair_with(self, other: "Account") -> None:
        """Marks two accounts as one call's. Dropping either also drops a large partner, before any other call."""
        if not other._closed:
            self._partner, other._partner = other, self

    def close(self) -> None:
        self._budget._accounts.discard(self)
        self.release(self.nbytes)
        self._closed, self.on_drop, self._partner = True, None, None
        self._budget._shrink()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _add(self, nbytes: int) -> None:
        if not self._closed:
            self.nbytes += nbytes
            self._budget.used += nbytes


@dataclass(eq=False, slots=True)
class _Waiter:
    account: Account
    nbytes: int
    admitted: asyncio.Future[None]


class MemoryBudget:
    """Admits calls in order of arrival while their memory fits, and drops calls to keep within the limit.

    Large reservations fill only three quarters of the limit. The rest is for small calls, and for the output of calls
    that are already running.
    """

    def __init__(self, limit_mb: int) -> None:
        self.limit = limit_mb * MIB
        self.used = 0
        self.waiting = 0  # calls that wait for room
        self.refusals = 0  # calls that were refused or dropped since the start
        self._arrived = 0  # the bytes that waiting calls hold already
        self._peak = 0  # the most that was used since memory was last given back
        self._accounts: set[Account] = set()
        self._small: deque[_Waiter] = deque()
        self._large: deque[_Waiter] = deque()
        self._watch: asyncio.TimerHandle | None = None

    @property
    def full(self) -> bool:
        """Whether new work that will have a large output should wait."""
        return self.used > self.limit * 3 // 4

    def account(self, on_drop: Callable[[RolltapError], None] | None = None) -> Account:
        """Opens an account for one call. Close it when the call ends.

        If the budget drops the call, it closes the account and calls `on_drop`, which must end the call with that
        error and free its memory. A call without `on_drop` is never dropped.
        """
        self._accounts.add(account := Account(self, on_drop))
        return account

    @asynccontextmanager
    async def reserved(self, nbytes: int) -> AsyncIterator[None]:
        """Holds `nbytes` for the length of the block. See `Account.reserve`."""
        with self.account() as account:
            await account.reserve(nbytes)
            yield

    async def wait_unless_small(self, nbytes: int) -> None:
        """Waits while the budget is too full for work to start whose output may take `nbytes`. It reserves nothing."""
        if self.full and nbytes > SMALL_BYTES:
            async with self.reserved(SMALL_BYTES + 1):
                pass

    def refusal(self, problem: str) -> RolltapError:
        """Counts a refusal, and returns its error."""
        self.refusals += 1
        return error("OVERLOADED", f"{self._is_full()}, and {problem}", retry_after=1)

    def _is_full(self) -> str:
        return f"the memory budget of {self.limit // MIB} MiB (--memory-budget-mb) is full"

    def _fits(self, nbytes: int) -> bool:
        return self.used + nbytes <= (self.limit if nbytes <= SMALL_BYTES else self.limit * 3 // 4)

    async def _wait_for_room(self, account: Account, nbytes: int, arrived: int) -> None:
        queue = self._small if nbytes <= SMALL_BYTES else self._large
        if not queue and self._fits(nbytes):
            account._add(nbytes)
            return
        if arrived and self._arrived > self.limit // 8:
            raise self.refusal("too many large requests wait for it")
        self._arrived += arrived
        queue.append(waiter := _Waiter(account, nbytes, asyncio.get_running_loop().create_future()))
        self.waiting += 1
        try:
            if self._watch is None:
                self._drop_stalled()
            await asyncio.wait([waiter.admitted], timeout=WAIT_SECONDS)
            if not waiter.admitted.done():
                raise self.refusal(f"had no room for this call within {WAIT_SECONDS:g} seconds")
        except BaseException:
            with suppress(ValueError):
                queue.remove(waiter)
            account.release(nbytes if waiter.admitted.done() else 0)  # this also admits the calls behind this one
            raise
        finally:
            self.waiting -= 1
            self._arrived -= arrived

    def _admit(self) -> None:
        for queue in (self._small, self._large):
            while queue and self._fits(queue[0].nbytes):
                waiter = queue.popleft()
                waiter.account._add(waiter.nbytes)
                waiter.admitted.set_result(None)

    def _shrink(self) -> None:
        """Gives memory back to the system after a quarter of the budget was freed. The calls first drop their data."""
        if self._peak - self.used > self.limit // 4:
            asyncio.get_running_loop().call_later(0.1, self._shrink_unless_refilled, self._peak)
            self._peak = self.used

    def _shrink_unless_refilled(self, peak: int) -> None:
        """Under a steady stream of large calls, memory that is given back would only be faulted in again."""
        self._peak = max(self._peak, self.used)
        if peak - self._peak > self.limit // 4:
            return_free_memory()
        else:
            self._peak = max(self._peak, peak)
            self._shrink()

    def _drop_stalled(self) -> None:
        """Drops stalled calls, largest first, until no call waits. It repeats for as long as calls wait."""
        self._watch = None
        for account in self._droppable():
            if (self._small or self._large) and account.nbytes and _is_stalled(account):
                self._drop(account)
        if self._small or self._large:
            self._watch = asyncio.get_running_loop().call_later(STALL_SECONDS / 8, self._drop_stalled)

    def _drop_largest(self) -> None:
        """Drops stalled calls, and then large ones, until the rest fit."""
        for account in sorted(self._droppable(), key=_is_stalled, reverse=True):
            if self.used > self.limit and account.nbytes and (account.nbytes > SMALL_BYTES or _is_stalled(account)):
                self._drop(account)

    def _droppable(self) -> list[Account]:
        accounts = (account for account in self._accounts if account.on_drop and account.nbytes)
        return sorted(accounts, key=lambda account: account.nbytes, reverse=True)

    def _drop(self, account: Account) -> None:
        held = f"{account.nbytes / MIB:.1f} MiB"
        if _is_stalled(account):
            self.refusals += 1
            failure = error("SLOW_READER", f"{self._is_full()}, and this call held {held} while its caller stalled")
        else:
            failure = self.refusal(f"this call held the most, {held}")
        partner = account._partner
        for each in (account, partner) if partner and partner.nbytes > SMALL_BYTES else (account,):
            on_drop = each.on_drop
            each.close()
            if on_drop:
                on_drop(failure)


def _is_stalled(account: Account) -> bool:
    return account.stalled_since is not None and time.monotonic() - account.stalled_since > STALL_SECONDS
