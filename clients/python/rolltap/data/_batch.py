"""A batch, and the columns that it is drawn from."""

from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import ml_dtypes
import numpy as np
import torch

from rolltap._wire import errors
from rolltap._wire.hooks import Site
from rolltap._wire.stamps import Version, read_stamp
from rolltap._wire.tensors import Array
from rolltap.client._reader import Window
from rolltap.client._windows import label


class _RowSource(str):
    """A row's request id, with the other facts about the row that are not arrays.

    A DataLoader rebuilds a batch from its four fields, and keeps strings as they are.
    """

    version: Version
    labels: Mapping[str, str]
    group_id: str
    scores: Mapping[str, float]


class _Scores(dict[str, torch.Tensor]):
    def __missing__(self, name: str) -> torch.Tensor:
        raise KeyError(f"{name!r} is not among the dataset's scores; pass scores=[{name!r}] to ActivationDataset")


class ActivationBatch(NamedTuple):
    """B rows. Row i is at `positions[i]` of `request_ids[i]`, whose token there is `token_ids[i]`."""

    activations: Any
    """A tensor of [B, ...]. For several series, a dict of such tensors by (hook, layer)."""
    token_ids: torch.Tensor
    """int64 [B]."""
    positions: torch.Tensor
    """int64 [B]."""
    request_ids: list[str]

    @property
    def weight_versions(self) -> list[str]:
        """The version of the weights that made each row of the first series, or "" where it is unknown."""
        return [each.version.name for each in self._sources]

    @property
    def update_ids(self) -> list[str]:
        """The update that loaded those weights, or "" for the weights that a worker started with."""
        return [each.version.update_id for each in self._sources]

    @property
    def update_orders(self) -> torch.Tensor:
        """int64 [B]. That update's place among the fleet's updates, or 0."""
        return torch.tensor([each.version.update_order for each in self._sources])

    @property
    def labels(self) -> list[Mapping[str, str]]:
        """The labels of each row's request."""
        return [each.labels for each in self._sources]

    @property
    def group_ids(self) -> list[str]:
        return [each.group_id for each in self._sources]

    @property
    def scores(self) -> dict[str, torch.Tensor]:
        """float64 [B] for each name in the dataset's `scores`: the score of each row's request."""
        sources = self._sources
        return _Scores(
            (name, torch.tensor([each.scores[name] for each in sources], dtype=torch.float64))
            for name in sources[0].scores
        )

    @property
    def _sources(self) -> list[_RowSource]:
        return cast(list[_RowSource], self.request_ids)


def columns(window: Window, scores: Mapping[str, float]) -> list[Array]:
    """Each series' values, and then the token ids, the positions and the rows' sources."""
    first = window.series[0]
    count = len(first.values)
    sources = np.empty(count, object)
    for stamp in set(first.stamps):
        source = _RowSource(first.request_id)
        source.version, source.scores = read_stamp(stamp), scores
        source.labels, source.group_id = window.labels, window.group_id
        sources[first.stamps == stamp] = np.array([source], object)
    places = np.arange(first.start, first.start + count)
    return [*(rows.values for rows in window.series), first.token_ids.astype(np.int64), places, sources]


def activations(site: Site, values: Array, dtype: torch.dtype | None) -> torch.Tensor:
    if values.dtype == ml_dtypes.bfloat16:
        stored = torch.from_numpy(values.view(np.int16)).view(torch.bfloat16)
    else:
        stored = torch.from_numpy(values)
    if dtype is None or not stored.is_floating_point():
        return stored
    largest = torch.finfo(dtype).max
    if largest < torch.finfo(stored.dtype).max and stored.nan_to_num(0, 0, 0).abs().max().item() > largest:
        raise errors.invalid("dtype", f"{label(site)} has a value beyond {largest:g}, which {dtype} cannot hold")
    return stored.to(dtype)
