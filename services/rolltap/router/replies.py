"""Checks that a worker's chunk holds what was asked for, from the arrays' shapes alone."""

from rolltap._wire.chunks import Chunk
from rolltap.v1.generation_pb2 import Outputs


class BadReply(Exception):
    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"{field} {problem}")
        self.field = field


def expected_arrays(outputs: Outputs) -> dict[str, tuple[int, ...]]:
    """The name of each array that has a row per output token, and the shape of a row."""
    expected: dict[str, tuple[int, ...]] = {"token_ids": (), "logprobs": ()}
    if outputs.top_logprobs:
        expected["top_token_ids"] = expected["top_logprobs"] = (outputs.top_logprobs,)
    return expected


def check_chunk(chunk: Chunk, expected: dict[str, tuple[int, ...]]) -> None:
    arrays = chunk.arrays
    if not arrays:
        return
    tokens = arrays["token_ids"].size if "token_ids" in arrays else 0
    for name, row in expected.items():
        if name not in arrays:
            raise BadReply(name, "is missing")
        if arrays[name].shape != (tokens, *row):
            raise BadReply(name, f"has the shape {list(arrays[name].shape)}, not {[tokens, *row]}")
    if len(arrays) > len(expected):
        raise BadReply(min(arrays.keys() - expected.keys()), "was not asked for")
