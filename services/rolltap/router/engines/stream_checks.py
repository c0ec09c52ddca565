"""Health checks on a worker's Serve stream. With 500 workers, two RPCs for each check would take half a core."""

import asyncio
import itertools

from rolltap.v1.worker_pb2 import CheckAnswer, DescribeResponse


class StreamChecks:
    def __init__(self, has_news: asyncio.Event) -> None:
        """`has_news` wakes the stream's writer."""
        self._has_news = has_news
        self._numbers = itertools.count(1)
        self._waiting: dict[int, asyncio.Future[DescribeResponse | None]] = {}
        self._unsent = 0

    async def ask(self, timeout: float) -> DescribeResponse | None:
        """Returns None unless the worker says in time that it is healthy."""
        self._unsent = number = next(self._numbers)
        loop = asyncio.get_running_loop()
        self._waiting[number] = loop.create_future()
        self._has_news.set()
        timer = loop.call_later(timeout, self.receive, CheckAnswer(number=number))
        try:
            return await self._waiting[number]
        finally:
            timer.cancel()
            del self._waiting[number]

    def take_unsent(self) -> int:
        """The value for ServeRequest.check."""
        number, self._unsent = self._unsent, 0
        return number

    def receive(self, answer: CheckAnswer) -> None:
        """An answer also holds for the checks that began before its own."""
        for number, waiting in self._waiting.items():
            if number <= answer.number and not waiting.done():
                waiting.set_result(answer.description if answer.HasField("description") else None)

    def give_up(self) -> None:
        self._unsent = 0
        self.receive(CheckAnswer(number=next(self._numbers)))
