"""Calls on many sessions at once."""

from collections.abc import AsyncGenerator, Iterable, Mapping
from typing import Any

from rolltap._wire.errors import converting
from rolltap._wire.messages import json_values
from rolltap.client._options import set_fields
from rolltap.client._samples import Sample
from rolltap.client._session import SessionInfo, fetch_samples, new_key, read_info
from rolltap.client._transport import Transport
from rolltap.v1 import session_pb2 as pb


class BulkSessionCalls:
    _transport: Transport

    async def sessions(
        self, *, metadata: Mapping[str, Any] | None = None, timeout: float | None = None
    ) -> AsyncGenerator[SessionInfo, None]:
        """Yields every session, fetching a page at a time.

        Args:
            metadata: Yields only the sessions that were created with all of these values.
        """
        with converting("metadata"):
            request = pb.ListSessionsRequest(metadata=json_values(metadata or {}))
        rpc = "SessionService/ListSessions"
        async for page in self._transport.pages(rpc, request, pb.ListSessionsResponse, timeout):
            for session in page.sessions:
                yield read_info(session)

    async def samples(
        self,
        session_ids: Iterable[str] | str,
        *,
        max_seq_len: int | None = None,
        include_retried: bool = False,
        timeout: float | None = None,
    ) -> list[Sample]:
        """The samples of these sessions, in their order. Raises NotFoundError if a session is missing.

        The options are those of `Session.samples`.
        """
        request = set_fields(pb.GetSamplesRequest(), max_seq_len=max_seq_len, include_retried=include_retried)
        _add_ids(request, session_ids)
        return await fetch_samples(self._transport, request, timeout) if request.session_ids else []

    async def delete_sessions(self, session_ids: Iterable[str] | str, *, timeout: float | None = None) -> int:
        """Deletes those of the sessions that exist, and returns their number."""
        request = pb.DeleteSessionsRequest(idempotency_key=new_key())
        _add_ids(request, session_ids)
        rpc = "SessionService/DeleteSessions"
        return (await self._transport.call_retrying(rpc, request, pb.DeleteSessionsResponse, timeout)).deleted


def _add_ids(request: pb.GetSamplesRequest | pb.DeleteSessionsRequest, session_ids: Iterable[str] | str) -> None:
    with converting("session_ids"):
        request.session_ids.extend([session_ids] if isinstance(session_ids, str) else list(session_ids))
