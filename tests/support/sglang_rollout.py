"""How the stand-in for SGLang samples one request, with SGLang's own rules and rounding, and what it replies."""

import base64

import numpy as np

from tests.support.models import VOCAB_SIZE
from tests.support.stock_sampling import draw, log_softmax, reshaped, stop_tokens, version_spans

LAYERS, K = 3, 2
LOWEST = float(np.finfo(np.float32).min)  # what SGLang sends for -inf
_GROWING = (
    "output_token_logprobs",
    "output_top_logprobs",
    "output_token_ids_logprobs",
    "output_token_sampling_mask",
    "output_token_sampling_logprobs",
)


def token_at(position):
    return 3 + position * 7 % 300


def passes(count, base):
    """Layer 0 chooses nothing, so its buffer keeps its zeros."""
    rows = np.arange(base, base + count * LAYERS * K, dtype=np.int32).reshape(count, LAYERS, K)
    rows[:, 0] = 0
    return rows


class Canned:
    """A `forward` that needs no weights. The best token is `token_at(position)`, and then come the ids after it."""

    end_tokens = ()
    is_greedy = True

    def logits(self, _weights, token_ids):
        position = len(token_ids)
        return np.roll(np.arange(VOCAB_SIZE) / -(8 + position % 3), token_at(position))

    def experts(self, _weights, token_ids):
        return passes(len(token_ids), 0)


def _packed(values, dtype):
    return base64.b64encode(np.array(values, dtype).tobytes()).decode()


def _flat(key, rows, dtype):
    return {f"{key}_b64": _packed(np.hstack([[], *rows]), dtype), f"{key}_b64_dtype": dtype}


class Rollout:
    def __init__(self, forward, body, max_tokens):
        self.tokens = []
        self._forward, self._body, self._max_tokens = forward, body, max_tokens
        self._params = {"temperature": 1, "top_k": -1, "top_p": 1, "min_p": 0, **body["sampling_params"]}
        if self._params["temperature"] == 0 or self._params["top_k"] == 1:  # as in a batch that is all greedy
            self._params |= {"temperature": 1, "top_k": 1}
        self._steps = []  # for each token, every id's logprob and the ids that survived the filters
        self._versions, self._row_weights, self._retractions = [], [], 0

    def prefill_again(self, weights):
        self._row_weights, self._retractions = [weights] * len(self._row_weights), self._retractions + 1

    def step(self, weights, version):
        """Samples a token, and returns the finish reason if there is one."""
        params, so_far = self._params, [*self._body["input_ids"], *self.tokens]
        stops = set() if params.get("ignore_eos") else stop_tokens(self._forward, params)
        banned = stops if len(self.tokens) < params.get("min_new_tokens", 0) else ()
        logprobs = log_softmax(reshaped(self._forward.logits(weights, so_far), params, self.tokens, banned))
        probs = np.exp(logprobs)
        if params["top_k"] != 1:
            with np.errstate(divide="ignore"):
                logprobs = np.log(probs)
        logprobs, survivors = logprobs.clip(min=LOWEST), self._survivors(probs)
        self.tokens.append(draw(self._forward, survivors, logprobs, params.get("sampling_seed", 0), len(so_far)))
        self._steps.append((logprobs, survivors))
        self._versions.append(version)
        self._row_weights += [weights] * (len(so_far) - len(self._row_weights))
        if self.tokens[-1] in stops:
            return {"type": "stop", "matched": self.tokens[-1]}
        return {"type": "length", "length": self._max_tokens} if len(self.tokens) == self._max_tokens else None

    def _survivors(self, probs):
        """Top-p looks at the whole distribution, and applies even when it is 1."""
        ranked, top_k = np.argsort(-probs, kind="stable"), self._params["top_k"]
        best = probs[ranked]
        before = np.cumsum(best, dtype=np.float64).astype(np.float32) - best
        kept = (before <= self._params["top_p"]) & (best > 0) & (best >= best[0] * self._params["min_p"])
        return ranked[kept & (np.arange(len(best)) < top_k)] if top_k > 0 else ranked[kept]

    def output(self, version, finish, cut, is_echo):
        """The reply, from output token `cut` on. An echo answers an abort in the queue, where the rows are gone."""
        body = self._body
        count = 0 if is_echo and body.get("return_routed_experts") and not body.get("stream") else len(self.tokens)
        tokens, steps = self.tokens[:count], self._steps[:count]
        meta = {"finish_reason": finish, "completion_tokens": count, "weight_version": version}
        meta["output_token_logprobs"] = [[float(s[0][t]), t, None] for t, s in zip(tokens, steps, strict=True)]
        if k := body.get("top_logprobs_num"):
            meta |= self._top([logprobs for logprobs, _ in steps], k)
        if ids := body.get("token_ids_logprob"):
            meta["output_token_ids_logprobs"] = [[[float(row[each]), each, None] for each in ids] for row, _ in steps]
        if body.get("return_sampling_mask"):
            meta |= self._mask(tokens, steps)
        if finish:
            meta["weight_versions"] = version_spans(self._versions[:count])
        if not is_echo:
            meta |= {"cached_tokens": 1, "num_retractions": self._retractions, **(self._rows() if finish else {})}
        meta |= {key: meta[key][cut:] for key in _GROWING if key in meta}
        return {"text": "", "output_ids": tokens[cut:], "meta_info": meta}

    def _top(self, rows, k):
        ids = [np.argsort(-row, kind="stable")[:k] for row in rows]
        values = [row[best] for row, best in zip(rows, ids, strict=True)]
        if self._body.get("return_flat_raw_top_logprobs_b64"):
            return {
                **_flat("output_top_logprobs_val_flat", values, "float32"),
                **_flat("output_top_logprobs_idx_flat", ids, "int32"),
                "output_top_logprobs_shape": [len(rows), k],
                "output_top_logprobs_null_prefix": 0,
            }
        pairs = (zip(a.tolist(), b.tolist(), strict=True) for a, b in zip(values, ids, strict=True))
        return {"output_top_logprobs": [[[*pair, None] for pair in row] for row in pairs]}

    def _mask(self, tokens, steps):
        ids = [survivors.tolist() for _, survivors in steps]
        values = [log_softmax(logprobs[survivors]).tolist() for logprobs, survivors in steps]
        if self._body.get("sampling_logprobs_mode") != "support":
            values = [row[kept.index(token)] for row, kept, token in zip(values, ids, tokens, strict=True)]
        if not self._body.get("return_flat_raw_sampling_mask_b64"):
            return {"output_token_sampling_mask": ids, "output_token_sampling_logprobs": values}
        return {
            **_flat("output_token_sampling_mask_flat", ids, "int32"),
            **_flat("output_token_sampling_mask_row_lengths", map(len, ids), "int32"),
            **_flat("output_token_sampling_logprobs_flat", values, "float32"),
        }

    def _rows(self):
        consumed, meta = [*self._body["input_ids"], *self.tokens[:-1]], {}
        if self._body.get("return_routed_experts"):
            under = {weights: self._forward.experts(weights, consumed) for weights in set(self._row_weights)}
            rows = [under[weights][position] for position, weights in enumerate(self._row_weights)]
            meta["routed_experts"] = _packed(rows[self._body.get("routed_experts_start_len", 0) :], "int32")
        if self._body.get("return_indexer_topk"):
            meta["indexer_topk"] = _packed(passes(len(consumed), 1000), "int32")
        return meta
