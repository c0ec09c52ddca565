"""Timeouts as gRPC and `threading` take them."""

from numbers import Real

from rolltap._wire.errors import invalid

# Past 2**63 nanoseconds gRPC's deadline overflows and the call fails at once, and a lock's wait raises OverflowError.
_ENDLESS_SECONDS = 10 * 365 * 86_400


def finite(timeout: float | None) -> float | None:
    """Returns None for a timeout that will never pass, such as `math.inf`. Refuses one that is not a number."""
    if timeout is None:
        return None
    if not isinstance(timeout, Real) or timeout != timeout:
        raise invalid("timeout", f"must be a number of seconds or None, not {timeout!r}")
    return None if timeout > _ENDLESS_SECONDS else timeout
