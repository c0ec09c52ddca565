"""Deals with the two ways in which float32 rounding in SGLang's sampler loses unlikely candidates.

SGLang takes the log of a softmax, so a logprob underflows once its probability is too small for a float32. Nothing can
restore such a value, and the rollout is refused. SGLang also applies top-p when it is 1, which drops the candidates
after the running sum rounds to above 1. Together those have a probability of about 1e-7, and the mask gets them back.
"""

import math

import numpy as np

from rolltap._wire.output_arrays import wants_mask
from rolltap._wire.tensors import Array
from rolltap.router.engines.http.refusals import needs_backend
from rolltap.router.engines.options.names import SGLANG
from rolltap.router.engines.options.translation import read_options
from rolltap.router.request import Request
from rolltap.serving.options.validation import mask_mode, temperature_of

# A probability below exp(_LOWEST_EXACT) is a float32 denormal with few digits, and one below exp(_UNDERFLOW) is 0. So a
# finite logprob below _UNDERFLOW comes from log_softmax, which SGLang uses in a greedy batch or in deterministic mode.
_LOWEST_EXACT, _UNDERFLOW = -90.0, -104.0
# These options ban tokens that the router cannot count, so their -inf cannot be told from underflow. From this
# temperature up, underflow would take a logit that is over 40 below the best, and -inf counts as a ban.
_BANS = frozenset(
    {
        "json_schema",
        "regex",
        "ebnf",
        "structural_tag",
        "min_new_tokens",
        "custom_logit_processor",
        "max_thinking_tokens",
    }
)
_WARM = 0.5


class Candidates:
    def __init__(self, request: Request, vocab_size: int) -> None:
        sampling, outputs = request.sampling, request.outputs
        body, params = read_options(request, SGLANG)
        temperature = temperature_of(sampling)
        self._outputs = outputs
        self._banned = [token for token, bias in sampling.logit_bias.items() if bias == -math.inf]
        self._allowed = vocab_size - len(self._banned)
        self._trusts_bans = any((body | params).get(name) for name in _BANS) and not 0 < temperature < _WARM
        only_top_k = temperature > 0 and params.get("top_p", sampling.top_p or 1) == 1 and not sampling.min_p
        # The size of every mask, if top-k alone decides it. Any other filter drops the unlikely candidates anyway.
        self._mask_size = min(sampling.top_k, self._allowed) if wants_mask(outputs) and only_top_k else 0
        self.width = max(outputs.top_logprobs, self._mask_size)  # how many candidates to ask SGLang for

    def apply(self, arrays: dict[str, Array], ids: Array, logprobs: Array) -> None:
        """Adds the top k to a reply's `arrays`, and completes its mask. `ids` and `logprobs` are [T, width]."""
        if k := self._outputs.top_logprobs:
            self._check_exact(logprobs[:, :k], "outputs.top_logprobs")
            arrays["top_token_ids"] = np.ascontiguousarray(ids[:, :k])
            arrays["top_logprobs"] = np.ascontiguousarray(logprobs[:, :k])
        if "mask_sizes" in arrays and (short := arrays["mask_sizes"] < self._mask_size).any():
            self._complete_mask(arrays, short, ids[short, : self._mask_size], logprobs[short, : self._mask_size])

    def check_chosen(self, logprobs: Array, chosen: Array) -> None:
        possible = ~np.isin(chosen, [-1, *self._banned])
        self._check_exact(logprobs[:, possible], "outputs.chosen_token_ids")

    def _check_exact(self, logprobs: Array, field: str) -> None:
        low = logprobs[:, : self._allowed]
        if low.min(initial=0) >= _LOWEST_EXACT:
            return
        low = low[low < _LOWEST_EXACT]
        if (low > _UNDERFLOW).any() or (np.isneginf(low).any() and not self._trusts_bans):
            raise needs_backend(
                "sglang",
                field,
                f"SGLang loses logprobs below {_LOWEST_EXACT:g}, and some of these candidates are that unlikely; "
                "ask for fewer, or raise the temperature",
            )

    def _complete_mask(self, arrays: dict[str, Array], short: Array, ids: Array, logprobs: Array) -> None:
        """Replaces the `short` rows of the mask by those rows' best candidates.

        The candidates that SGLang dropped are too unlikely to change the renormalised logprob of any other.
        """
        self._check_exact(logprobs, "outputs.sampling_mask")
        possible = ids >= 0
        sizes = arrays["mask_sizes"].copy()
        was_short = np.repeat(short, sizes)
        sizes[short] = possible.sum(1)
        is_short = np.repeat(short, sizes)
        replacements = {"mask_token_ids": ids}
        if mask_mode(self._outputs) == "support":
            replacements["mask_support_logprobs"] = logprobs - np.logaddexp.reduce(logprobs, axis=1, keepdims=True)
        for name, rows in replacements.items():
            merged = np.empty(len(is_short), arrays[name].dtype)
            merged[is_short], merged[~is_short] = rows[possible], arrays[name][~was_short]
            arrays[name] = merged
        arrays["mask_sizes"] = sizes
