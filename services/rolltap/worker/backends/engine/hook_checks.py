"""Decides which hooks hold what their names say, from a trial's rows and the arithmetic of the residual stream.

Models differ in how they carry the residual, and an engine may fuse its sum into a norm or leave it split over ranks.
A hook that reads the wrong tensor breaks one of the identities here, and is then not offered.
"""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from rolltap._wire.hooks import Site
from rolltap._wire.tensors import Array
from rolltap.worker.backends.engine.messages import edited_site

# The share of values that must satisfy a sum to within their rounding.
_AGREEING = 0.99
# The relative error that a fit of the final norm may leave. bfloat16's rounding leaves about a fifth of it.
_NORM_ERROR = 0.02


def trusted_sites(rows: Mapping[Site, Array], layer_count: int, steered: Mapping[Site, Array] = {}) -> list[Site]:
    """`rows` has [tokens, hidden], in the model's dtype, for each site that gave a row for every token.

    `steered` has the vector that an edit added at each site.
    """
    values = {site: each.astype(np.float64) for site, each in rows.items()}
    rounding = 2 * max((float(ml_dtypes.finfo(each.dtype).eps) for each in rows.values()), default=0) + 1e-5

    def is_sum(total: Site, *terms: Site) -> bool | None:
        """None if a site has no rows."""
        if not {total, *terms} <= values.keys():
            return None
        parts = np.stack(np.broadcast_arrays(steered.get(total, 0), *(values[term] for term in terms)))
        return bool(np.mean(abs(values[total] - parts.sum(0)) <= rounding * abs(parts).sum(0)) >= _AGREEING)

    layers = range(layer_count)
    pre, attn, mlp, post = (
        [Site(hook, n) for n in layers] for hook in ("resid_pre", "attn_out", "mlp_out", "resid_post")
    )
    embed, final = Site("embed", None), Site("final_ln", None)
    sums = [is_sum(post[n], pre[n], attn[n], mlp[n]) for n in layers]
    adds_up = True in sums and False not in sums
    is_normed = {post[-1], final} <= values.keys() and _is_norm_of(values[final], values[post[-1]])

    trusted = [final] if is_normed else []
    if adds_up:
        trusted += [site for n in layers if sums[n] for site in (attn[n], mlp[n])]
    if adds_up or is_normed:
        trusted += [site for site in post if site in values]
        joins = [is_sum(pre[n], post[n - 1]) for n in layers[1:]]
        if False not in joins and (True in joins or adds_up):
            trusted += [site for site, joined in zip(pre, [pre[0] in values, *joins], strict=True) if joined]
    if pre[0] in trusted and is_sum(pre[0], embed):
        trusted.append(embed)
    return trusted


def editable_sites(
    sites: Sequence[Site], rows: Mapping[Site, Array], layer_count: int, steered: Mapping[Site, Array]
) -> list[Site]:
    """Those of the trusted `sites` whose edited rows the rest of a steered trial used, so that the identities hold."""
    lost = {edited_site(site) for site in {*sites}.difference(trusted_sites(rows, layer_count, steered))}
    if Site("final_ln", None) in lost:
        lost.add(Site("resid_post", layer_count - 1))
    usable = steered.keys() - lost
    return [site for site in sites if edited_site(site) in usable]


def _is_norm_of(normed: Array, rows: Array) -> bool:
    """Whether an RMS norm or a layer norm, with some weight and bias for each channel, turns `rows` into `normed`."""
    targets = normed - normed.mean(0)
    for shifted in (rows, rows - rows.mean(1, keepdims=True)):
        with np.errstate(invalid="ignore", divide="ignore"):
            unit = shifted / np.linalg.norm(shifted, axis=1, keepdims=True)
            unit -= unit.mean(0)
            weights = np.nan_to_num((unit * targets).sum(0) / (unit * unit).sum(0))
        if np.linalg.norm(targets - unit * weights) < _NORM_ERROR * np.linalg.norm(targets):
            return True
    return False
