"""vLLM's form of the sampling mask. Its clients count on getting logprobs from after the filters beside it."""

from collections.abc import Mapping

import numpy as np

from rolltap._wire.tensors import Array
from rolltap.router.fronts.http.json_arrays import by_token
from rolltap.router.fronts.http.lazy_json import Joined


def mask_rows(arrays: Mapping[str, Array]) -> Joined:
    return by_token(arrays["mask_sizes"], arrays["mask_token_ids"]) if "mask_sizes" in arrays else Joined([])


def after_filters(arrays: Mapping[str, Array]) -> Mapping[str, Array]:
    """Renormalises the logprobs over each token's mask, if there is one. A candidate outside the mask gets -inf."""
    if "mask_sizes" not in arrays:
        return arrays
    filtered = {**arrays, "logprobs": arrays["mask_selected_logprobs"]}
    if "top_logprobs" in arrays:
        rows = np.arange(len(arrays["mask_sizes"]), dtype=np.int64) << 32  # makes one key of a row and a token id
        survivors = np.repeat(rows, arrays["mask_sizes"]) + arrays["mask_token_ids"]
        is_kept = np.isin(rows[:, None] + arrays["top_token_ids"], survivors)
        shifted = arrays["top_logprobs"] + (filtered["logprobs"] - arrays["logprobs"])[:, None]
        filtered["top_logprobs"] = np.where(is_kept, shifted, np.float32(-np.inf))
    return filtered
