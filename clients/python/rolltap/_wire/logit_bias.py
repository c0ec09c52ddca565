"""Reads a `logit_bias` whose token ids may be text, as JSON's keys and flags are."""

import re
from collections.abc import Iterable

_DECIMAL = re.compile("0|-?[1-9][0-9]*")


def bias_by_token(pairs: Iterable[tuple[int | str, float]]) -> dict[int, float]:
    """Raises ValueError for a token that is given twice, or for text such as "1_0" or "05", which int() would take."""
    bias: dict[int, float] = {}
    for key, amount in pairs:
        if isinstance(key, str) and not _DECIMAL.fullmatch(key):
            raise ValueError(f"the key {key[:32]!r} must be a token id in plain decimal digits, without a leading zero")
        if (token_id := int(key) if isinstance(key, str) else key) in bias:
            raise ValueError(f"the token {token_id} is given twice")
        bias[token_id] = amount
    return bias
