"""Spells NaN and the infinities, which JSON has no numbers for."""

import json
import math
from typing import Any


def spell_non_finite(value: Any) -> Any:
    """Replaces non-finite floats, at any depth, with the strings "NaN", "Infinity" and "-Infinity".

    protobuf, numpy and JavaScript's Number() all read those.
    """
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [spell_non_finite(each) for each in value]
    if isinstance(value, dict):
        return {key: spell_non_finite(each) for key, each in value.items()}
    return value
