"""Results as JSON Lines, and the file that takes them."""

import json
import math
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from rolltap.cli.prompts.entry import Entry
from rolltap.client import Rollout
from rolltap.serving.startup import StartupError

# What JSON leaves raw, but a terminal obeys or a reader takes for a line's end.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    return _CONTROLS.sub(lambda found: f"\\x{ord(found[0]):02x}", text)


def entry_record(index: int, entry: Entry) -> dict[str, Any]:
    return {"index": index, "line": entry.line, "prompt": entry.prompt, "fields": entry.fields}


def rollout_record(rollout: Rollout) -> dict[str, Any]:
    """Every attribute that is not None, as plain values. A float32 is exact as a double."""
    values = {"sample": rollout.index, **vars(rollout)}
    del values["index"]
    values["weight_versions"] = [span._asdict() for span in rollout.weight_versions]
    values["sampling_mask"] = rollout.sampling_mask and _plain(vars(rollout.sampling_mask))
    return _plain(values)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in values.items() if v is not None}


def json_line(record: dict[str, Any]) -> str:
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(_spelled(record), ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def _spelled(value: Any) -> Any:
    """JSON has no number for -inf, so it becomes the string "-Infinity", as in protobuf's JSON."""
    if isinstance(value, float):
        return value if math.isfinite(value) else json.dumps(value)
    if isinstance(value, list):
        return [_spelled(item) for item in value]
    return {key: _spelled(item) for key, item in value.items()} if isinstance(value, dict) else value


def write_stdout(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


@contextmanager
def output_file(path: Path, *, overwrite: bool) -> Iterator[Callable[[str], None]]:
    """Yields a function that writes and flushes. A run without results leaves the path as it found it."""
    existed, written = path.exists(), False
    if path.is_file() and not overwrite:
        raise StartupError(f"{path} exists: choose another --output, or give --overwrite")

    def write(text: str) -> None:
        nonlocal written
        if not written and path.is_file():
            file.truncate(0)
        written = True
        file.write(text.encode())
        file.flush()

    with path.open("ab" if existed else "xb") as file:
        try:
            yield write
        finally:
            if not existed and not written:
                path.unlink(missing_ok=True)
