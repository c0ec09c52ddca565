"""Gives a call an id, by which the telemetry service can tell a retry from a different call."""

import hashlib
from collections.abc import Iterable, Sequence

from rolltap.router.request import Prompt, Request
from rolltap.v1.generation_pb2 import Capture
from rolltap.v1.telemetry_pb2 import Origin


def call_origin(request: Request, prompts: Sequence[Prompt], model_name: str | None) -> Origin:
    """The id digests the idempotency key and the request, so a key reused for another request deletes nothing."""
    if not request.idempotency_key:
        return _now(Origin())
    plain = ascii([request.idempotency_key, request.n, sorted(request.engine_options.items())]).encode()
    own = (part for prompt in prompts if prompt.request for part in (prompt.request.sampling, prompt.request.outputs))
    options = (request.sampling, request.outputs, request.capture or Capture(), *own)
    arrays = (tokens for prompt in prompts for tokens in (prompt.token_ids, prompt.scored))
    parts = [
        plain,
        *([model_name.encode()] if model_name else []),
        *([f"adapter {request.adapter}".encode()] if request.adapter else []),
        *([ascii(sorted(request.labels.items())).encode()] if request.labels else []),
        *(message.SerializeToString(deterministic=True) for message in (*options, *request.edits)),
        *(b"" if tokens is None else tokens.tobytes() for tokens in arrays),
    ]
    return _now(Origin(call_id=_digest(parts)))


def turn_origin(session_id: str, header: bytes, key: str, request_digest: bytes) -> Origin:
    """The id includes the session's `header`, which tells the session from a deleted one that had the same id."""
    call_id = _digest([session_id.encode(), header, key.encode(), request_digest]) if key else ""
    return _now(Origin(session_id=session_id, call_id=call_id))


def _now(origin: Origin) -> Origin:
    origin.call_time.GetCurrentTime()
    return origin


def _digest(parts: Iterable[bytes]) -> str:
    hasher = hashlib.sha256()
    for part in parts:
        hasher.update(b"%d:" % len(part))
        hasher.update(part)
    return hasher.hexdigest()[:32]
