"""Ranges of positions."""

from collections.abc import Iterable, Iterator


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def without(whole: range, part: range) -> tuple[range, range]:
    return range(whole.start, min(whole.stop, part.start)), range(max(whole.start, part.stop), whole.stop)


def cut(ranges: Iterable[range], most: int) -> Iterator[range]:
    for each in ranges:
        for start in range(0, len(each), most):
            yield each[start : start + most]
