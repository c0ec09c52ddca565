"""Tracebacks for a log that must hold no users' text."""

import os
import traceback

from rolltap._wire.errors import RolltapError


def safe_traceback(failure: BaseException) -> str:
    """Python's traceback without the exceptions' messages and notes, which often quote the value that caused them."""
    return "\n".join(_lines(failure, set()))


def safe_summary(failure: BaseException) -> str:
    """The exception's class, with the details that come from a fixed set."""
    kind = type(failure)
    name = kind.__qualname__ if kind.__module__ == "builtins" else f"{kind.__module__}.{kind.__qualname__}"
    if isinstance(failure, RolltapError):
        return f"{name}: {failure.reason}"
    if isinstance(failure, OSError) and isinstance(failure.errno, int):
        return f"{name}: {os.strerror(failure.errno)}"
    return name


def _lines(failure: BaseException, seen: set[int]) -> list[str]:
    seen.add(id(failure))
    lines = []
    cause = failure.__cause__ or (None if failure.__suppress_context__ else failure.__context__)
    if cause is not None and id(cause) not in seen:
        lines += [*_lines(cause, seen), "That exception led to this one:"]
    if failure.__traceback__:
        lines.append("Traceback (most recent call last):")
        lines += [frame.rstrip("\n") for frame in traceback.format_tb(failure.__traceback__)]
    lines.append(safe_summary(failure))
    for member in failure.exceptions if isinstance(failure, BaseExceptionGroup) else ():
        lines += ["One of the group's exceptions:", *_lines(member, seen)]
    return lines
