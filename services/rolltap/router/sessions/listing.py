"""Pages through the stored sessions, and picks those with the given metadata."""

import json
from collections.abc import Mapping

from rolltap._wire.channels import MAX_REPLY_BYTES, MIB
from rolltap._wire.errors import converting, invalid
from rolltap.router.json_fields import read_json_map
from rolltap.router.sessions.tree_cache import SESSION_ID
from rolltap.router.store.base import Store
from rolltap.v1.session_pb2 import Session
from rolltap.v1.session_store_pb2 import StoredSession

# How many headers are read from the store at a time, which bounds the memory that a listing takes.
_STEP = 50
# The store has no index on metadata. A page ends after this much reading, so that a call stays short when few match.
_SCANNED_SESSIONS, _SCANNED_BYTES = 5000, 32 * MIB


async def list_page(store: Store, after: str, size: int, metadata: Mapping[str, str]) -> tuple[list[Session], str]:
    """Returns up to `size` sessions with ids above `after`, and the next page's `after`, empty at the end."""
    if after and not SESSION_ID.fullmatch(after):
        raise invalid("page_token", "it did not come from this call")
    read_json_map(metadata, "metadata")
    wanted = {name: _comparable(text) for name, text in metadata.items()}
    sessions: list[Session] = []
    room, scanned, scanned_bytes = MAX_REPLY_BYTES, 0, 0
    while headers := await store.headers(after, _STEP):
        for session_id, header in headers:
            if scanned == _SCANNED_SESSIONS or scanned_bytes >= _SCANNED_BYTES:
                return sessions, after
            stored = StoredSession.FromString(header)
            if _has(stored.settings.metadata, wanted):
                room -= len(header) + 64
                if len(sessions) == size or room < 0:
                    return sessions, after
                sessions.append(describe(session_id, stored))
            after, scanned, scanned_bytes = session_id, scanned + 1, scanned_bytes + len(header)
    return sessions, ""


def describe(session_id: str, stored: StoredSession) -> Session:
    return Session(id=session_id, settings=stored.settings, create_time=stored.create_time)


def _has(metadata: Mapping[str, str], wanted: Mapping[str, object]) -> bool:
    with converting("metadata"):
        return all(name in metadata and _comparable(metadata[name]) == value for name, value in wanted.items())


def _comparable(text: str) -> object:
    """Parses JSON with each number in a tuple, because in Python 1 equals True, and NaN does not equal itself."""
    return json.loads(
        text, parse_int=lambda n: (int(n),), parse_float=lambda n: (float(n),), parse_constant=lambda name: (name,)
    )
