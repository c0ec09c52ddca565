"""The check on an idempotency key, which is the same over gRPC and HTTP."""

from rolltap._wire.errors import invalid

MAX_KEY_BYTES = 256


def idempotency_key(key: str) -> str:
    if len(key.encode()) > MAX_KEY_BYTES:
        raise invalid("idempotency_key", f"may have at most {MAX_KEY_BYTES} bytes")
    return key
