"""Blocking calls made of coroutines.

Client code is written once, as coroutines over a `Transport`. The blocking transport never suspends, so its
coroutines can be run to their end without an event loop or a thread, and Ctrl-C works as in any blocking call.
"""

import functools
from collections.abc import AsyncGenerator, Callable, Coroutine, Generator
from typing import Any, Concatenate, ParamSpec, TypeVar, cast

P = ParamSpec("P")
R = TypeVar("R")


def finish(coroutine: Coroutine[Any, Any, R]) -> R:
    """Runs a coroutine that awaits nothing but a `BlockingTransport`."""
    try:
        coroutine.send(None)
    except StopIteration as end:
        return cast(R, end.value)
    raise RuntimeError("a blocking call tried to suspend")


def iterate(items: AsyncGenerator[R, None]) -> Generator[R, None, None]:
    """Iterates over an async generator that awaits nothing but a `BlockingTransport`."""
    try:
        while True:
            yield finish(anext(items))
    except StopAsyncIteration:
        pass
    finally:
        finish(items.aclose())


def blocking(method: Callable[Concatenate[Any, P], Coroutine[Any, Any, R]]) -> Callable[Concatenate[Any, P], R]:
    """Turns an async method into a blocking method, for a class that keeps its async counterpart in `_twin`."""

    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> R:
        return finish(method(self._twin, *args, **kwargs))

    return run


def blocking_stream(
    method: Callable[Concatenate[Any, P], AsyncGenerator[R, None]],
) -> Callable[Concatenate[Any, P], Generator[R, None, None]]:
    """Does what `blocking` does, for a method that returns an async generator."""

    @functools.wraps(method)
    def run(self: Any, /, *args: P.args, **kwargs: P.kwargs) -> Generator[R, None, None]:
        return iterate(method(self._twin, *args, **kwargs))

    return run
