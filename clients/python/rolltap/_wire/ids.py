"""Names for requests and sessions."""

import secrets
import time


def new_id() -> str:
    """Of one length, so that no id is a prefix of another, and in order of time, so that stored rows cluster."""
    return f"{time.time_ns() // 1_000_000:012x}{secrets.token_hex(10)}"
