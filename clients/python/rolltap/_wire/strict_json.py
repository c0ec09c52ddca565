"""Numbers that JSON lacks."""

import json
import math
from typing import Any


def spell_non_finite(value: Any) -> Any:
    """With "NaN", "Infinity" and "-Infinity" as strings, which protobuf, numpy and JavaScript's Number() all read."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list | tuple):
        return [spell_non_finite(each) for each in value]
    if isinstance(value, dict):
        return {key: spell_non_finite(each) for key, each in value.items()}
    return value
