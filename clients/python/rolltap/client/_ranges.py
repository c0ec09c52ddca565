"""Ranges of positions."""

from collections.abc import Iterable, Iterator, Sequence


def overlap(first: range, second: range) -> range:
    start = max(first.start, second.start)
    return range(start, max(start, min(first.stop, second.stop)))


def common(first: Sequence[range], second: Sequence[range]) -> list[range]:
    """The positions that are in both lists of ascending ranges."""
    return [both for one in first for other in second if (both := overlap(one, other))]


def without(whole: range, part: range) -> tuple[range, range]:
    return range(whole.start, min(whole.stop, part.start)), range(max(whole.start, part.stop), whole.stop)


def cut(ranges: Iterable[range], most: int) -> Iterator[range]:
    for each in ranges:
        for start in range(0, len(each), most):
            yield each[start : start + most]
