"""The kinds of caller. Each method makes one call or one session from a seeded `rng`, and enters it in the ledger."""

import asyncio
import time
from contextlib import aclosing, suppress
from functools import partial

import numpy as np

from rolltap.client import DeadlineError, RolltapError, UnavailableError
from tests.benchmarks.soak.activations import capture
from tests.benchmarks.soak.canned import VOCAB_SIZE
from tests.benchmarks.soak.ledger import answers

# How many of each run at once. The first two keep 1,200 rollouts in flight.
CALLERS = {
    "batches": 120,
    "streams": 30,
    "slow_readers": 2,
    "stalled_readers": 1,
    "bursts": 1,
    "cancellations": 4,
    "aborts": 2,
    "deadlines": 2,
    "sessions": 16,
    "captures": 3,
    "cancelled_captures": 1,
    "rescored_captures": 1,
    "captured_sessions": 1,
}
# Calls at once. A burst delays every other new call, so the first, which is a short soak's only one, is small. The
# later ones give a router over the 1,000 waiting calls at which gRPC by default starts to cancel them.
BURST, LATER_BURST = 200, 2400
STALLED = 6


class Load:
    def __init__(self, cluster, client, own_clients, ledger, activations, over):
        self._routers = cluster.routers
        self._client = client  # takes turns over the routers, and repeats calls
        self._own_clients = own_clients  # by router. They repeat nothing, so the ledger knows who served a call.
        self._ledger = ledger
        self._activations = activations
        self._over = over

    async def repeat(self, kind, rng):
        while not self._over.is_set():
            try:
                await getattr(self, kind)(rng)
                self._ledger.counts[kind.replace("_", " ")] += 1
            except _RouterKilled:
                self._ledger.counts["calls cut by a router's death"] += 1
            except RolltapError as failure:
                self._ledger.faults.append(f"one of the {kind} failed with {failure.reason}: {failure}")

    async def batches(self, rng):
        prompt, options = _prompt(rng), _canned(rng, n=8)
        self._ledger.enter(answers(await self._client.generate([prompt], **options)), prompt, options, whole=True)

    async def streams(self, rng):
        await self._stream(self._client, _prompt(rng), _canned(rng, n=8))

    async def slow_readers(self, rng):
        """Up to 16 MB arrive while it sleeps. The router may refuse it, after what it had buffered."""
        await self._dawdle(rng, rng.randint(1, 4), rng.randint(500, 4000), rng.uniform(2, 6))

    async def stalled_readers(self, rng):
        """Several stop reading together, and their unread output fills much of the routers' memory budgets."""
        self._ledger.counts["stalled calls"] += STALLED
        await _together(self._dawdle(rng, 4, 3000, 8) for _ in range(STALLED))
        await self._rest(rng.uniform(30, 60))

    async def bursts(self, rng):
        async def call(prompt, options):
            self._ledger.enter(answers(await self._client.generate([prompt], **options)), prompt, options, whole=True)

        await self._rest(rng.uniform(10, 20))
        if self._over.is_set():
            return
        size = LATER_BURST if self._ledger.counts["calls in bursts"] else BURST
        options = (_real(rng, max_tokens=4, engine_options={"pace": 4}) for _ in range(size))
        await _together(call(_prompt(rng), each) for each in options)
        self._ledger.counts["calls in bursts"] += size
        await self._rest(120)

    async def cancellations(self, rng):
        await self._stream(self._client, _prompt(rng), _canned(rng, n=4), _leave_after(rng.randint(1, 40)))

    async def aborts(self, rng):
        """The abort goes through either router."""
        count = rng.randint(1, 10)

        async def abort(pieces):
            if len(pieces) == count:
                await self._client.abort(pieces[-1].request_id)

        got = await self._stream(self._client, _prompt(rng), _canned(rng, n=2), abort, whole=False)
        self._ledger.counts["aborted rollouts"] += sum(answer.finish_reason == "abort" for answer in got)

    async def deadlines(self, rng):
        """No canned rollout is this quick."""
        options = _canned(rng, n=2) | {"timeout": rng.uniform(0.5, 3)}
        try:
            await self._stream(self._own_clients[self._routers[0]], _prompt(rng), options)
        except DeadlineError:
            return
        self._ledger.faults.append("a call outlived its deadline")

    async def sessions(self, rng):
        options = _canned(rng) | {"top_logprobs": 4, "max_tokens": rng.randint(10, 30), "engine_options": {"pace": 4}}
        await self._session(rng, options, rng.randint(2, 8))

    async def captures(self, rng):
        await self._capture(rng, _real(rng, n=2) | {"capture": capture()})

    async def cancelled_captures(self, rng):
        await self._capture(rng, _real(rng, n=2) | {"capture": capture()}, _leave_after(rng.randint(1, 12)))

    async def rescored_captures(self, rng):
        options = {"capture": capture(allow_recompute=True), "engine_options": {"pace": 8}}
        await self._capture(rng, _real(rng) | options)

    async def captured_sessions(self, rng):
        await self._session(rng, _real(rng) | {"max_tokens": 12, "capture": capture()}, rng.randint(2, 4))

    async def _dawdle(self, rng, n, tokens, pause):
        options = _real(rng, n=n, max_tokens=tokens, top_logprobs=128, engine_options={"pace": 250})

        async def dawdle(pieces):
            await asyncio.sleep(pause if len(pieces) == 1 else 0.02)

        try:
            await self._stream(self._client, _prompt(rng), options, dawdle)
        except UnavailableError as failure:
            if failure.reason not in ("SLOW_READER", "OVERLOADED"):
                raise
            self._ledger.counts["slow and stalled readers refused"] += 1

    async def _rest(self, seconds):
        with suppress(TimeoutError):
            await asyncio.wait_for(self._over.wait(), seconds)

    async def _stream(self, client, prompt, options, on_piece=None, *, whole=True, began=None):
        """`on_piece` gets the pieces so far, and returns true to cancel the rest."""
        pieces, began = [], began or time.monotonic()
        try:
            async with aclosing(client.stream([prompt], **options)) as stream:
                async for piece in stream:
                    pieces.append(piece)
                    if on_piece and await on_piece(pieces):
                        whole = False
                        break
        except RolltapError as failure:
            self._ledger.enter(answers(pieces), prompt, options, whole=False)
            if self._router_died(failure, client, began):
                raise _RouterKilled from None
            raise
        self._ledger.enter(got := answers(pieces), prompt, options, whole=whole)
        return got

    async def _capture(self, rng, options, on_piece=None):
        prompt, pause = _prompt(rng), rng.uniform(1, 3)
        began, router = time.monotonic(), await self._pick(rng)
        got = await self._stream(self._own_clients[router], prompt, options, on_piece, began=began)
        for answer in got:
            killed = partial(router.killed_since, began)
            self._activations.enter(answer, real="engine_options" not in options, router_killed=killed)
        await asyncio.sleep(pause)

    async def _session(self, rng, options, length):
        session = await self._client.create_session(extend_after_length=True, **options)
        turns, messages = [], []
        for number in range(length):
            messages.append({"role": "user", "content": f"Question {rng.getrandbits(32)}?"})
            answer, reply = await self._turn(rng, session.id, messages, f"turn {number}")
            messages.append(reply)
            before = turns[-1].all_token_ids if turns else []
            continues = np.array_equal(answer.prompt[: len(before)], before)
            self._ledger.expect(continues, f"turn {answer.request_id} does not continue the one before it")
            self._ledger.enter([answer], answer.prompt, options, whole=True, first_row=max(len(before) - 1, 0))
            self._ledger.counts["turns"] += 1
            turns.append(answer)
            if "capture" in options:
                self._activations.enter(answer, real=True)
                await asyncio.sleep(1)
        self._ledger.sessions[session.id] = turns
        await self._ledger.check_session(session)

    async def _turn(self, rng, session_id, messages, key):
        """Repeats it under one key until it is acknowledged. Some are cancelled, or their reply ignored, at first."""
        mishap = rng.choice(["cancel", "ignore", None, None, None, None])
        while True:
            began, router = time.monotonic(), await self._pick(rng)
            session = self._own_clients[router].session(session_id)
            try:
                if mishap == "cancel":
                    async with aclosing(session.stream_chat(messages, idempotency_key=key)) as pieces:
                        await anext(pieces)
                else:
                    reply = await session.chat(messages, idempotency_key=key)
                    if not mishap:
                        return answers([reply.rollout])[0], reply.message
            except RolltapError as failure:
                passing = failure.reason in ("DUPLICATE_CALL", "STORE_UNAVAILABLE")
                if not passing and not self._router_died(failure, self._own_clients[router], began):
                    raise
            self._ledger.counts["repeated turns"] += 1
            mishap = None

    async def _pick(self, rng):
        """One of the routers, unless that is not serving yet. The first always is."""
        router = rng.choice(self._routers)
        try:
            await self._own_clients[router].workers()
        except UnavailableError:
            return self._routers[0]
        return router

    def _router_died(self, failure, client, began):
        routers = [router for router in self._routers if client in (self._client, self._own_clients[router])]
        return failure.reason == "UNAVAILABLE" and any(router.killed_since(began) for router in routers)


class _RouterKilled(Exception):
    pass


async def _together(calls):
    """Waits for all the calls, and then raises a failure if there was one, a router's death last."""
    failures = filter(None, await asyncio.gather(*calls, return_exceptions=True))
    if failure := min(failures, key=lambda each: isinstance(each, _RouterKilled), default=None):
        raise failure


def _leave_after(count):
    async def leave(pieces):
        return len(pieces) >= count

    return leave


def _prompt(rng):
    return [rng.randrange(3, VOCAB_SIZE) for _ in range(rng.randint(1, 48))]


def _real(rng, **options):
    sampling = {"seed": rng.getrandbits(32), "max_tokens": rng.randint(8, 40), "ignore_eos": True}
    return sampling | {"top_logprobs": 4, **options}


def _canned(rng, **options):
    """It takes from 25 to 60 steps."""
    pace = rng.randint(1, 4)
    outputs = {"top_logprobs": rng.choice([0, 4, 32]), "routed_experts": rng.random() < 0.5}
    return _real(rng, max_tokens=pace * rng.randint(25, 60), engine_options={"pace": pace}, **outputs, **options)
