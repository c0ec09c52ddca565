"""How far two correct runs of one model may be apart.

docs/reference/python/audit.md has the measurements behind the factors.
"""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array

LOGPROBS = Site("logprobs", None)

# Limits on one token's error and on a series' typical error, in units of epsilon * sqrt(layers passed).
_ACTIVATION_FACTORS = (12.0, 2.5)
# The same limits for logprobs, in epsilons. Relative to the largest logit, a deep model measures no noisier than a
# shallow one.
_LOGPROB_FACTORS = (8.0, 1.25)
# float32 accumulates its sums in float32, while the half types use a wider accumulator. So float32's noise is a larger
# multiple of its epsilon.
_FLOAT32_EPSILON = 16 * torch.finfo(torch.float32).eps
# Fewer tokens than this have no typical error.
_MIN_TYPICAL = 8


@dataclass(frozen=True, eq=False)
class Errors:
    """One series' relative error at each of `positions`, which ascend."""

    site: Site
    positions: Array
    values: Array
    depth: int = 1  # the layers that have run by then
    stored_as: torch.dtype = torch.float32
    # From this position on, an expert may have flipped unseen, so single tokens prove nothing.
    unsure_from: int | None = None
    # Whether the errors follow a pattern that rounding cannot make, however small they are.
    systematic: bool = False

    @property
    def typical(self) -> float:
        """The typical error: the mean for logprobs, and otherwise the median.

        Most logprobs are near 0 and hardly move, so their median says little. Where an unrecorded expert flip could
        spoil their mean, they use the median too.
        """
        by_mean = self.site == LOGPROBS and self.unsure_from is None
        return float(np.mean(self.values) if by_mean else np.median(self.values))


@dataclass(frozen=True)
class Noise:
    dtype: torch.dtype  # the coarser of the two that the models compute in

    def limits(self, site: Site, depth: int, stored_as: torch.dtype = torch.float32) -> tuple[float, float]:
        """Returns the limits for one token and for the typical token. Rounding errors add up like a random walk."""
        single, typical = _LOGPROB_FACTORS if site == LOGPROBS else _ACTIVATION_FACTORS
        unit = max(torch.finfo(self.dtype).eps, _FLOAT32_EPSILON) * math.sqrt(max(depth, 1))
        storage = torch.finfo(stored_as).eps
        return single * unit + storage, typical * unit + storage

    def excess(self, errors: Errors) -> float:
        """The typical error as a multiple of its limit."""
        return errors.typical / self.limits(errors.site, errors.depth, errors.stored_as)[1]

    def first_beyond(self, errors: Errors) -> int | None:
        """The first position whose error is more than rounding explains."""
        single, typical = self.limits(errors.site, errors.depth, errors.stored_as)
        values, positions = errors.values, errors.positions
        if errors.systematic:
            return int(positions[(values >= min(values.mean(), typical)).argmax()])
        if len(values) >= _MIN_TYPICAL and errors.typical > typical:
            # If the tokens before the first gross error are within the limits, a chance outlier among them is not where
            # the difference starts.
            gross = int((values > single).argmax())
            sound = gross > 0 and np.median(values[:gross]) <= typical
            return int(positions[gross if sound else (values > typical).argmax()])
        beyond = values > single
        if errors.unsure_from is not None:
            unsure = positions >= errors.unsure_from
            beyond[unsure] = np.isinf(values[unsure])
        return int(positions[beyond.argmax()]) if beyond.any() else None


def coarsest(*dtypes: torch.dtype) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)


def narrowest_holding(values: Tensor) -> torch.dtype:
    """Returns the narrowest dtype that holds the values exactly.

    That reveals a half-precision model even if its rows were stored as float32.
    """
    for dtype in (torch.bfloat16, torch.float16):
        if values.dtype == dtype or torch.equal(values.to(dtype).to(values.dtype), values):
            return dtype
    return torch.float32


def difference(ours: Tensor, theirs: Tensor) -> Tensor:
    """Returns the elementwise difference, with 0 where both have the same infinity or both have NaN."""
    return (ours - theirs).masked_fill_((ours == theirs) | (ours.isnan() & theirs.isnan()), 0)


def distances(ours: Tensor, theirs: Tensor) -> Tensor:
    """[2, rows]: how far apart each pair of rows is, and how long the sampler's is."""
    ours, theirs = (rows.reshape(len(rows), -1).float() for rows in (ours, theirs))
    return torch.stack([difference(ours, theirs).norm(dim=1), theirs.nan_to_num(0, 0, 0).norm(dim=1)])


def relative(measured: Tensor) -> Array:
    """Turns `distances` into relative errors. A row that happens to be short is measured against the median row."""
    apart, length = measured
    length = length.clamp(min=length.median()).clamp(min=torch.finfo(torch.float32).tiny)
    errors: Tensor = apart / length
    return errors.nan_to_num(math.inf, math.inf).numpy()
