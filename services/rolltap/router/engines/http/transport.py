"""Exchanges JSON and server-sent events with one worker over HTTP. Every failure is raised as a RolltapError."""

import asyncio
import functools
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from typing import Any

import aiohttp
import orjson

from rolltap._wire import errors
from rolltap._wire.credentials import Credentials
from rolltap._wire.errors import RolltapError
from rolltap._wire.tls import client_context
from rolltap.router.model.hf_config import describe_model, load_config
from rolltap.serving.process.keepalive import calling_socket
from rolltap.serving.process.startup import StartupError
from rolltap.v1.worker_pb2 import DescribeResponse

MAX_REPLY_BYTES = 1 << 31  # for one reply or event, which may hold every expert row of a long rollout
_ERROR_BYTES = 1 << 14
_DENIALS = (401, 403)
_CONNECT_SECONDS = 10
_READ_AHEAD_BYTES = 1 << 21  # with aiohttp's default, a large reply stops and starts its socket many times
_IDLE_SECONDS = 3  # SGLang and vLLM both close a connection that has been idle for 5 seconds

Parser = Callable[[bytes], Any]

_describe_model = functools.lru_cache(maxsize=16)(describe_model)
_load_config = functools.lru_cache(maxsize=16)(load_config)


def token_count(value: Any) -> int:
    """Reads a number of tokens from a reply. Call it inside `Transport.reading`, which handles its ValueError."""
    if not 0 <= (count := int(value)) < 1 << 31:
        raise ValueError(f"{count} is not a number of tokens")
    return count


def release_number(version: str) -> tuple[int, ...]:
    """The first three numbers of an engine's version."""
    return tuple(map(int, re.findall(r"\d+", version)[:3]))


class Transport:
    def __init__(self, url: str, model: str | None, credentials: Credentials, trust_remote_code: bool) -> None:
        self.url = url
        self.config: Any = None  # the model's transformers config, once `model_config` has read it
        self.model = model  # where that config comes from
        self._credentials = credentials
        self._tls = credentials.tls if url.startswith("https://") else None
        self._trust_remote_code = trust_remote_code
        self._session: aiohttp.ClientSession | None = None

    async def model_config(self, reported: str) -> DescribeResponse:
        """Returns a new description of the model, made from its config files.

        The model is the router's --model if that is set, and otherwise the first name that the worker reported and that
        could be loaded.
        """
        name = self.model or reported
        description = DescribeResponse()
        try:
            description.CopyFrom(await asyncio.to_thread(_describe_model, name, self._trust_remote_code))
            self.config = self.config or await asyncio.to_thread(_load_config, name, self._trust_remote_code)
        except StartupError as failure:
            raise errors.error("WORKER_FAILED", f"the worker {self.url}: {failure}", worker=self.url) from None
        self.model = name
        return description

    async def status(self, path: str) -> int:
        """Returns the status of a GET. The only statuses that raise are those that refuse the router's token."""
        async with self._open("GET", path, None) as response:
            await self._start_of(response)
            if response.status in _DENIALS:
                raise self.refusal(response.status, "")
            return response.status

    async def get(self, path: str) -> Any:
        return await self._call("GET", path, None)

    async def post(
        self, path: str, body: object = None, headers: Mapping[str, str] | None = None, parse: Parser = orjson.loads
    ) -> Any:
        """The reply's JSON, or None if the reply is of another type."""
        return await self._call("POST", path, body, headers, parse)

    async def events(self, path: str, body: object, headers: Mapping[str, str] | None = None) -> AsyncGenerator[Any]:
        """Posts, and yields each event's JSON until [DONE]. Wrap it in `aclosing`."""
        async with self._open("POST", path, body, headers) as response:
            await self._check_status(response)
            if response.content_type != "text/event-stream":
                raise self.bad_reply("stream", f"came as {response.content_type}")
            line = bytearray()
            async for data in response.content.iter_any():
                *ends, rest = data.split(b"\n")
                for end in ends:
                    line += end
                    if line.startswith(b"data:"):
                        if line[5:16].strip() == b"[DONE]":
                            return
                        yield self._parse(memoryview(line)[5:])
                    line = bytearray()
                line += rest
                self._check_size(len(line))
        raise self.lost("its stream broke off")

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()

    def lost(self, why: str) -> RolltapError:
        return errors.error("WORKER_LOST", f"lost the worker {self.url}: {why}", retry_after=1, worker=self.url)

    def unfit(self, problem: str) -> RolltapError:
        return errors.error("WORKER_FAILED", f"the worker {self.url} {problem}", worker=self.url)

    def bad_reply(self, field: str, problem: str) -> RolltapError:
        message = f"the worker {self.url} sent a bad reply: {field} {problem}"
        return errors.error("BAD_WORKER_REPLY", message, field=field, worker=self.url)

    def refusal(self, status: int, message: str) -> RolltapError:
        """The error for an HTTP status, whether of a response or inside a stream. The metadata has the `status`."""
        if status in _DENIALS:  # this is not the caller's fault, and the worker's message may quote the token
            return self.lost(f"it answered {status}: check --engine-token")
        reason = {429: "OVERLOADED", 502: "WORKER_LOST", 503: "WORKER_LOST"}.get(status)
        return errors.error(
            reason or ("INVALID_FIELD" if 400 <= status < 500 else "INTERNAL"),
            f"the worker {self.url} answered {status}: {message}",
            retry_after=1 if reason else None,
            worker=self.url,
            status=status,
        )

    @contextmanager
    def reading(self, field: str) -> Iterator[None]:
        """Turns an exception from reading a malformed reply into BAD_WORKER_REPLY, with the name of the field."""
        try:
            yield
        except KeyError as fault:
            raise self.bad_reply(field, f"lacks {fault}") from None
        except (ValueError, TypeError, IndexError, AttributeError, OverflowError) as fault:
            raise self.bad_reply(field, f"cannot be read ({str(fault)[:200]})") from None

    async def _call(
        self,
        method: str,
        path: str,
        body: object,
        headers: Mapping[str, str] | None = None,
        parse: Parser = orjson.loads,
    ) -> Any:
        async with self._open(method, path, body, headers) as response:
            await self._check_status(response)
            pieces, size = [], 0
            async for data, _ in response.content.iter_chunks():  # `iter_any` would join the pieces that wait
                pieces.append(data)
                self._check_size(size := size + len(data))
        if not size or response.content_type != "application/json":
            return None
        reply = b"".join(pieces)
        pieces.clear()
        with self.reading("body"):
            return parse(reply)

    @asynccontextmanager
    async def _open(
        self, method: str, path: str, body: object, headers: Mapping[str, str] | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0,  # the fleet limits the load
                keepalive_timeout=_IDLE_SECONDS,
                socket_factory=calling_socket,
                ssl=client_context(self._tls) if self._tls else True,
            ),
            headers=self._credentials.metadata,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            trust_env=False,
            read_bufsize=_READ_AHEAD_BYTES,
        )
        options = orjson.OPT_SERIALIZE_NUMPY | orjson.OPT_NON_STR_KEYS
        data = None if body is None else orjson.dumps(body, option=options)
        try:
            async with self._session.request(
                method,
                self.url.rstrip("/") + path,
                data=None if data is None else aiohttp.BytesPayload(data, content_type="application/json"),
                headers=headers,
                allow_redirects=False,
                server_hostname=self._tls.server_name if self._tls else None,
            ) as response:
                yield response
        except (aiohttp.ClientError, OSError) as failure:
            raise self.lost(str(failure) or type(failure).__name__) from None

    async def _check_status(self, response: aiohttp.ClientResponse) -> None:
        if not 200 <= response.status < 300:
            text = await self._start_of(response)
            try:
                said = orjson.loads(text)
            except orjson.JSONDecodeError:
                said = text
            for key in ("error", "detail", "message"):
                said = said.get(key, said) if isinstance(said, dict) else said
            raise self.refusal(response.status, str(said).strip()[:500] or response.reason or "")

    @staticmethod
    async def _start_of(response: aiohttp.ClientResponse) -> str:
        try:
            data = await response.content.readexactly(_ERROR_BYTES)
        except asyncio.IncompleteReadError as short:
            data = short.partial
        return data.decode(errors="replace")

    def _parse(self, data: memoryview) -> Any:
        with self.reading("body"):
            return orjson.loads(data)

    def _check_size(self, size: int) -> None:
        if size > MAX_REPLY_BYTES:
            raise self.bad_reply("body", f"is over {MAX_REPLY_BYTES} bytes")
