"""Formats results as JSON Lines, writes the output file, and reads it back for --resume."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from rolltap._wire.stamps import span_fields
from rolltap._wire.strict_json import spell_non_finite
from rolltap.cli.commands.generate.prompts.entry import Entry, Note, excerpt
from rolltap.client import Rollout
from rolltap.serving.process.private_files import open_private, restrict
from rolltap.serving.process.startup import StartupError

# Characters that json.dumps leaves unescaped, but that a terminal acts on, a reader takes for a line break, or UTF-8
# cannot encode.
_UNSAFE_IN_JSON = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


def entry_record(index: int, entry: Entry) -> dict[str, Any]:
    return {"index": index, "line": entry.line, "prompt": entry.prompt, "fields": entry.fields}


def options_record(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options that are set, after a round trip through JSON, so that --resume can compare them."""
    plain = {**options}
    if capture := options.get("capture"):
        plain["capture"] = {name: value for name, value in asdict(capture).items() if value is not None}
        if isinstance(window := capture.tokens, range):
            plain["capture"]["tokens"] = f"{window.start}:{window.stop}"
    record: dict[str, Any] = json.loads(json_line(_plain(plain)))
    return record


def rollout_record(rollout: Rollout) -> dict[str, Any]:
    """Returns the rollout's attributes that are not None, as JSON values. A float32 converts to a double exactly."""
    values = {"sample": rollout.index, **vars(rollout)}
    del values["index"]
    values["weight_versions"] = [span_fields(span) for span in rollout.weight_versions]
    values["sampling_mask"] = rollout.sampling_mask and _plain(vars(rollout.sampling_mask))
    values["readouts"] = _plain(rollout.readouts) or None
    return _plain(values)


def _plain(values: dict[str, Any]) -> dict[str, Any]:
    return {name: v.tolist() if isinstance(v, np.ndarray) else v for name, v in values.items() if v is not None}


def json_line(record: dict[str, Any]) -> str:
    try:
        text = json.dumps(record, ensure_ascii=False, allow_nan=False)
    except ValueError:
        text = json.dumps(spell_non_finite(record), ensure_ascii=False)
    return _UNSAFE_IN_JSON.sub(lambda found: f"\\u{ord(found[0]):04x}", text) + "\n"


def write_stdout(text: str) -> None:
    sys.stdout.buffer.write(text.encode())
    sys.stdout.buffer.flush()


def finished_prompts(path: Path, entries: Iterable[Entry], options: dict[str, Any], note: Note) -> tuple[set[int], int]:
    """Returns the indices of the prompts that an earlier run finished, and the byte offset where their results end.

    `options` is this run's `options_record`. The earlier run must have had the same options.
    """
    found: dict[int, int] = {}  # by index, a hash of the prompt and its tools
    n = options.get("n", 1)
    end = sample = 0
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") and line.startswith(b'{"index": '[: len(line)]):
                break  # a write was cut short
            try:
                record = json.loads(line)
                index, fits = int(record["index"]), record["sample"] == sample
                prompt = _prompt_hash(record["prompt"], record["fields"])
                if "options" in record:
                    _check_options(path, record["options"], options)
                else:
                    note(f"{path} does not say which options it was sampled with, so they cannot be checked")
            except (ValueError, KeyError, TypeError, AttributeError):
                fits = False
            if not fits:
                raise StartupError(f"cannot resume: {path}, line {number} is not a result of a run with --n {n}")
            if not (sample := (sample + 1) % n):
                found[index], end = prompt, file.tell()
    done = {
        index for index, entry in enumerate(entries) if found.get(index) == _prompt_hash(entry.prompt, entry.fields)
    }
    if len(done) < len(found):
        raise StartupError(f"cannot resume: {path} holds results of other prompts than these")
    return done, end


def _prompt_hash(prompt: Any, fields: dict[str, Any]) -> int:
    return hash(repr((prompt, fields.get("tools"))))


def _check_options(path: Path, earlier: dict[str, Any], options: dict[str, Any]) -> None:
    if earlier != options:
        name = min(name for name in earlier.keys() | options.keys() if earlier.get(name) != options.get(name))
        theirs, ours = (_as_flag(name, each.get(name)) for each in (earlier, options))
        raise StartupError(f"cannot resume: {path} was sampled with {theirs}, and this run has {ours}")


def _as_flag(name: str, value: Any) -> str:
    flag = {"labels": "--label", "readouts": "--entropy"}.get(name, "--" + name.replace("_", "-"))
    if value is None:
        return f"no {flag}"
    return flag if name == "readouts" else f"{flag} {excerpt(value)}"


@contextmanager
def output_file(path: Path, *, keep: int | None) -> Iterator[Callable[[str], None]]:
    """Yields a function that writes and flushes. A run without results leaves the path as it found it.

    The results hold the prompts, so only the file's owner may read them.

    Args:
        keep: How many bytes of an existing file stay. With None, there must be no such file.
    """
    existed, written = path.exists(), False
    if path.is_file() and keep is None:
        raise StartupError(f"{path} exists: choose another --output, or give --resume or --overwrite")

    def write(text: str) -> None:
        nonlocal written
        if not written and path.is_file():
            restrict(path.resolve())
            file.truncate(keep or 0)
        written = True
        file.write(text.encode())
        file.flush()

    with open(path, "ab" if existed else "xb", opener=open_private) as file:
        try:
            yield write
        finally:
            if not existed and not written:
                path.unlink(missing_ok=True)
