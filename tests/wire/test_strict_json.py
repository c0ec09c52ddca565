import math

from rolltap._wire.strict_json import spell_non_finite


def test_only_numbers_that_json_lacks_are_spelled_at_any_depth():
    value = {"a": [(1, -math.inf), {"b": math.nan}], "c": math.inf, "d": [0.5, None, "inf"]}
    assert spell_non_finite(value) == {"a": [[1, "-Infinity"], {"b": "NaN"}], "c": "Infinity", "d": [0.5, None, "inf"]}
