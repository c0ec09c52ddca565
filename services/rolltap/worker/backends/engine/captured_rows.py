"""Turns the rows that the engine copied into the series, norms and dtypes that each request asked for."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import ml_dtypes  # noqa: F401 (it gives numpy the name "bfloat16")
import numpy as np

from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.gather import Stream, Take
from rolltap._wire.hooks import CAPTURE_DTYPES, NORM, Site, overflow_error, site_text
from rolltap._wire.tensors import Array
from rolltap.worker.backends.engine.messages import Captured
from rolltap.worker.backends.engine.runs import LiveRun
from rolltap.worker.capture.recorder import Cursor

_DTYPES: Mapping[int, str] = {code: name for name, code in CAPTURE_DTYPES.items()}


class CapturedRows:
    """One pass's rows, as a `HostCopy` that has already arrived. Rows of stopped runs are left out."""

    done = True

    def __init__(self, groups: Sequence[Captured], runs: Mapping[str, LiveRun]) -> None:
        self.taken: dict[Cursor, Take] = {}
        self.failures: dict[LiveRun, RolltapError] = {}
        self._blocks: list[tuple[tuple[Site, ...], Array, Sequence[Take]]] = []
        for group in groups:
            row = 0
            for run_id, start, end in group.spans:
                own, row = group.values[:, row : row + end - start], row + end - start
                if (live := runs.get(run_id)) and (cursor := live.sequence.cursor):
                    assert start == cursor.position
                    try:
                        self._add(cursor, group, own)
                    except RolltapError as failure:
                        self.failures[live] = failure

    def start(self) -> None:
        pass

    def blocks(self) -> Iterable[tuple[tuple[Site, ...], Array, Sequence[Take]]]:
        return self._blocks

    def _add(self, cursor: Cursor, group: Captured, values: Array) -> None:
        if group.lacking:
            raise lacking_error("capture.hooks", group.lacking[0])
        take = Take(cursor.stream, 0, range(values.shape[1]), cursor.position)
        self._blocks += [(sites, array, [take]) for sites, array in _series(cursor.stream, group.sites, values)]
        self.taken[cursor] = take


def lacking_error(field: str, site: Site) -> RolltapError:
    problem = "did not give one row for each token in this pass; the engine may split its batches"
    return unsupported(field, f"{site_text(site)} {problem}")


def _series(stream: Stream, copied: tuple[Site, ...], values: Array) -> Iterator[tuple[tuple[Site, ...], Array]]:
    plain = stream.sites
    if plain != copied:
        plain = tuple(site for site in stream.sites if not site.hook.endswith(NORM))
        norms = tuple(site for site in stream.sites if site.hook.endswith(NORM))
        rows = values[[copied.index(Site(hook.removesuffix(NORM), layer)) for hook, layer in norms]]
        yield norms, np.linalg.norm(rows.astype(np.float32), axis=2)
        values = values[[copied.index(site) for site in plain]]
    if plain:
        yield plain, _convert(plain, values, _DTYPES[stream.dtype]) if stream.dtype else values


def _convert(sites: tuple[Site, ...], values: Array, dtype: str) -> Array:
    with np.errstate(over="ignore"):
        converted = values.astype(dtype, copy=False)
    if dtype == "float16" and (overflowed := (np.isinf(converted) & np.isfinite(values)).any((1, 2))).any():
        raise overflow_error(sites[overflowed.argmax()])
    return converted
