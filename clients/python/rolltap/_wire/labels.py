"""Turns a caller's labels into text, and checks their limits."""

from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from rolltap._wire.errors import converting, invalid

MAX_LABELS = 64
MAX_NAME_BYTES = 128
MAX_VALUE_BYTES = 1024
GROUP = "group"  # the label that replaces a rollout's default group

# A value is text, a bool, or a number of Python, NumPy or torch.
Labels: TypeAlias = Mapping[str, Any]


def label_texts(labels: Labels) -> dict[str, str]:
    """The labels as checked text. Equal numbers give equal text, so 40, 40.0 and `torch.tensor(40)` are all "40"."""
    if not isinstance(labels, Mapping):
        raise invalid("labels", f"must map names to values, and not be a {type(labels).__name__}")
    texts = {}
    for name, value in labels.items():
        if not isinstance(name, str):
            raise invalid("labels", f"a name must be text, not {type(name).__name__}")
        with converting(f"labels[{name}]"):
            texts[name] = _text(value)
    with converting("labels"):  # a lone surrogate is not text
        check_labels(texts)
    return texts


def check_labels(labels: Mapping[str, str], field: str = "labels") -> None:
    if len(labels) > MAX_LABELS:
        raise invalid(field, f"has {len(labels)}; the most is {MAX_LABELS}")
    for name, value in labels.items():
        if not 1 <= len(name.encode()) <= MAX_NAME_BYTES:
            raise invalid(field, f"a name must have 1 to {MAX_NAME_BYTES} bytes")
        if len(value.encode()) > MAX_VALUE_BYTES:
            raise invalid(f"{field}[{name}]", f"a value may have at most {MAX_VALUE_BYTES} bytes")


def _text(value: Any) -> str:
    if hasattr(value, "detach") and value.ndim == 0:  # torch. NumPy has no bfloat16.
        value = (value.float() if str(value.dtype) == "torch.bfloat16" else value).numpy(force=True)
    if isinstance(value, np.ndarray) and value.ndim == 0:
        value = value[()]
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return str(int(value))
    if not isinstance(value, float | np.floating):
        raise TypeError(f"must be text or one number, not {type(value).__name__}")
    if not np.isfinite(value):
        raise ValueError(f"a number must be finite, not {value}")
    return np.format_float_positional(value, trim="-")
