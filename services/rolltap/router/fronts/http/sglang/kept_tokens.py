"""slime's form of the sampling mask, which its patch of SGLang returns whenever it samples with a top_p."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rolltap._wire.chunks import Chunk, join_arrays
from rolltap._wire.errors import invalid
from rolltap._wire.output_arrays import wants_mask
from rolltap.router.fronts.http.bodies import Json
from rolltap.router.fronts.http.lazy_json import Base64
from rolltap.serving.options.validation import MAX_MASK_TOP_K, temperature_of
from rolltap.v1.generation_pb2 import SAMPLING_MASK_MODE_SELECTED, Outputs, Sampling

_OPTION = "return_top_p_token_ids"
_FIELD = f"sampling_params.custom_params.{_OPTION}"
_MASK_ARRAYS = ("mask_sizes", "mask_token_ids", "mask_selected_logprobs")


def take_option(params: Json) -> tuple[Json, bool]:
    """Returns `sampling_params` without slime's option, and the option's value."""
    custom = params.get("custom_params")
    if not isinstance(custom, dict) or _OPTION not in custom:
        return params, False
    rest = dict(custom)
    if not isinstance(wanted := rest.pop(_OPTION), bool):
        raise invalid(_FIELD, "must be true or false")
    return params | {"custom_params": rest or None}, wanted


def ask_for_mask(sampling: Sampling, outputs: Outputs) -> None:
    if wants_mask(outputs):
        raise invalid(_FIELD, "set either this or return_sampling_mask")
    if temperature_of(sampling) != 0 and not 1 <= sampling.top_k <= MAX_MASK_TOP_K:
        raise invalid(_FIELD, f"it needs a top_k from 1 to {MAX_MASK_TOP_K}: in slime, set --rollout-top-k")
    outputs.sampling_mask = SAMPLING_MASK_MODE_SELECTED


def split_mask(chunks: Sequence[Chunk]) -> tuple[list[Chunk], Json]:
    """Returns the chunks without their mask, and the mask's keys for `meta_info`.

    slime's trainer renormalises its logprobs over the kept tokens, so the chunks' logprobs become those too.
    """
    plain, masks = [], []
    for chunk in chunks:
        arrays = dict(chunk.arrays)
        if "mask_sizes" in arrays:
            masks.append(Chunk(0, {name: arrays.pop(name) for name in _MASK_ARRAYS}))
            arrays["logprobs"] = masks[-1].arrays["mask_selected_logprobs"]
        plain.append(replace(chunk, arrays=arrays))
    mask, empty = join_arrays(masks), np.empty(0, np.int32)
    offsets = np.pad(mask.get("mask_sizes", empty), (1, 0)).cumsum(dtype=np.int32)
    return plain, {"top_p_token_ids": Base64(mask.get("mask_token_ids", empty)), "top_p_token_offsets": Base64(offsets)}
