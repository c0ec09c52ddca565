"""Keeps long texts from taking the router's memory and threads. A tokenizer holds over 100 bytes for each character."""

import asyncio
from collections.abc import Callable, Sized
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

LONG_CHARACTERS = 1 << 20
_SLICE_CHARACTERS = 1 << 17
# A cut in a word or a special token adds a few tokens to the count. This is far more than that.
_TOKENS_PER_CUT = 256

_LONG_TEXTS = ThreadPoolExecutor(1, "long-texts")


async def on_thread(characters: int, work: Callable[[], T]) -> T:
    """Runs work on texts of this total length in a thread. Long texts take turns on one thread of their own."""
    return await asyncio.get_running_loop().run_in_executor(_LONG_TEXTS if characters > LONG_CHARACTERS else None, work)


def has_more_tokens(limit: int, text: str, encode: Callable[[str], Sized]) -> bool:
    """Whether a long text certainly has over `limit` tokens. It tokenizes slices, until they have that many."""
    at_least = 0
    for start in range(0, len(text) if len(text) > LONG_CHARACTERS else 0, _SLICE_CHARACTERS):
        at_least += len(encode(text[start : start + _SLICE_CHARACTERS])) - _TOKENS_PER_CUT
        if at_least > limit:
            return True
    return False
