"""Sends a file's prompts concurrently, and writes the results in the file's order."""

import asyncio
import hashlib
import json
from collections import Counter, deque
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, cast

from rolltap.cli.commands.generate.output import entry_record, rollout_record
from rolltap.cli.commands.generate.prompts.entry import Entry, UnreadableError
from rolltap.cli.flags.access import Login
from rolltap.client import (
    AsyncClient,
    ChatOptions,
    InvalidRequestError,
    NotFoundError,
    Options,
    PermissionDeniedError,
    Rollout,
    RolltapError,
    UnauthenticatedError,
)
from rolltap.serving.process.startup import StartupError

MAX_CONCURRENCY = 2048  # half of the calls that a router queues by default
MAX_REFUSALS = 100
_LOOKAHEAD = 4  # the most prompts that are not written yet, as a multiple of the concurrency
RETRY_SECONDS = 90  # for a router that is full or restarting
_PROMPT_FIELDS = ("prompt", "messages", "tools", "outputs.routed_experts_start")

_Samples = list[tuple[Rollout, dict[str, Any] | None]]  # each rollout, with its message if it is a chat


@dataclass(frozen=True)
class Sampler:
    """Turns an entry into a call. Each entry gets its own call, so that a refused prompt fails no other prompt."""

    options: Options
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None

    def messages(self, entry: Entry) -> list[dict[str, Any]] | None:
        """Returns the messages to send, or None if the prompt is sent without the chat template."""
        if entry.is_chat:
            messages = cast(list[dict[str, Any]], entry.prompt)
        elif not self.chat:
            return None
        elif isinstance(entry.prompt, str):
            messages = [{"role": "user", "content": entry.prompt}]
        else:
            raise UnreadableError(entry.line, "--chat takes text or messages, not token ids")
        if self.system is None or messages[0].get("role") in ("system", "developer"):
            return messages
        return [{"role": "system", "content": self.system}, *messages]

    def for_each(self, entries: Iterable[Entry]) -> Iterator[tuple[Entry, "Sampler"]]:
        """Yields each entry with its sampler.

        Equal calls would give equal samples, so a repeat of a prompt gets its own seed, derived from the run's seed and
        the number of earlier copies.
        """
        seed, copies = self.options.get("seed"), Counter[bytes]()
        for entry in entries:
            sampler = self
            if seed is not None:
                messages = self.messages(entry)
                key = _digest([messages, entry.fields.get("tools") or None] if messages else entry.prompt)
                if copies[key]:
                    own_seed = int.from_bytes(_digest([seed, copies[key]])[:8], signed=True)
                    sampler = replace(self, options={**self.options, "seed": own_seed})
                copies[key] += 1
            yield entry, sampler

    async def sample(self, client: AsyncClient, entry: Entry) -> _Samples:
        if (messages := self.messages(entry)) is None:
            prompt = cast(str | list[int], entry.prompt)
            return [(rollout, None) for rollout in await client.generate([prompt], **self.options)]
        options = cast(ChatOptions, {**self.options, "chat_template_kwargs": self.chat_template_kwargs})
        options["tools"] = entry.fields.get("tools") or None
        return [(choice.rollout, choice.message) for choice in (await client.chat(messages, **options)).choices]


def _digest(value: Any) -> bytes:
    return hashlib.blake2b(json.dumps(value, sort_keys=True).encode(), digest_size=16).digest()


@dataclass
class Run:
    sampler: Sampler
    write: Callable[[list[dict[str, Any]]], None]
    """Takes the records of one prompt."""
    warn: Callable[[str], None]
    advance: Callable[[], None]
    done: Container[int] = ()
    """The indices of the prompts that an earlier run wrote."""
    written: int = 0
    refused: int = 0

    async def over(self, entries: Iterable[Entry], router: str, login: Login, concurrency: int | None) -> None:
        """Samples the entries. On a failure or cancellation, writes the prompts that finished and cancels the rest."""
        async with AsyncClient(router, **login, retry_seconds=RETRY_SECONDS) as client:
            try:
                workers = await client.workers(model=self.sampler.options.get("model"), timeout=30)
            except PermissionDeniedError:  # only an admin may see the fleet's size
                workers = []
            except (UnauthenticatedError, NotFoundError):
                raise
            except RolltapError as failure:
                raise StartupError(f"cannot ask the router ({failure}): start it, or set --router") from None
            # Send twice the fleet's capacity, so that a prompt is always waiting when another finishes.
            filling = 2 * max(32, sum(worker.capacity for worker in workers)) // (self.sampler.options.get("n") or 1)
            await self._over(entries, client, concurrency or min(max(filling, 2 * len(workers), 2), MAX_CONCURRENCY))

    async def _over(self, entries: Iterable[Entry], client: AsyncClient, concurrency: int) -> None:
        slots = asyncio.Semaphore(concurrency)
        held: deque[tuple[int, Entry, asyncio.Task[_Samples]]] = deque()

        async def write_oldest() -> None:
            await asyncio.wait([held[0][2]])
            index, entry, task = held.popleft()
            self._write(index, entry, task.result())

        try:
            async with asyncio.TaskGroup() as tasks:
                for index, (entry, sampler) in enumerate(self.sampler.for_each(entries)):
                    if index in self.done:
                        continue
                    held.append((index, entry, tasks.create_task(self._sample(client, sampler, entry, slots))))
                    if len(held) >= _LOOKAHEAD * concurrency:
                        await write_oldest()
                while held:
                    await write_oldest()
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None
        finally:
            for index, entry, task in held:
                if not task.cancelled() and not task.exception():
                    self._write(index, entry, task.result())

    async def _sample(self, client: AsyncClient, sampler: Sampler, entry: Entry, slots: asyncio.Semaphore) -> _Samples:
        async with slots:
            try:
                samples = await sampler.sample(client, entry)
            except RolltapError as failure:
                if not (isinstance(failure, InvalidRequestError) and (failure.field or "").startswith(_PROMPT_FIELDS)):
                    raise StartupError(f"stopped at line {entry.line}: {failure}") from None
                samples = []
                self.refused += 1
                self.warn(f"line {entry.line} was refused: {str(failure).removeprefix('prompts[0]: ')}")
                if self.refused >= MAX_REFUSALS:
                    raise StartupError(f"stopped after {MAX_REFUSALS} refused prompts") from None
        self.advance()
        return samples

    def _write(self, index: int, entry: Entry, samples: _Samples) -> None:
        if samples:
            given = entry_record(index, entry)
            self.write([given | ({"message": said} if said else {}) | rollout_record(each) for each, said in samples])
            self.written += 1
