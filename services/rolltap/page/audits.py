"""Reads what `rolltap audit --json` printed."""

import json
from pathlib import Path
from typing import Any

from rolltap.client import RequestRecord
from rolltap.serving.startup import StartupError

MAX_BYTES = 64 << 20

_FIGURES = ("max_logprob_gap", "kl", "expert_flip_share", "first_layer", "first_position")


def read_audit(path: Path, record: RequestRecord) -> dict[str, Any]:
    """The audit of `record`, from a file that holds it alone or among a session's."""

    def refusal(why: str) -> StartupError:
        return StartupError(f"--audit {path} {why}: give the output of `rolltap audit {record.request_id} --json`")

    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise refusal(f"is over the limit of {MAX_BYTES >> 20} MiB")
        audits = _audits(data.decode(json.detect_encoding(data)))
    except OSError as failure:
        raise refusal(f"cannot be read ({failure.strerror})") from None
    except (ValueError, RecursionError) as failure:
        raise refusal(f"is not JSON ({failure})") from None

    audit = next((each for each in audits if each.get("request_id") == record.request_id), None)
    if audit is None:
        raise refusal("holds no audit of this request")
    gaps = audit.get("logprob_gaps") or []
    if not isinstance(gaps, list) or len(gaps) not in (0, len(record.token_ids)):
        raise refusal(f"needs logprob_gaps for {len(record.token_ids)} output tokens")
    if not isinstance(audit.get("verdict"), str):
        raise refusal("has no verdict")
    try:
        figures = {name: _number(audit.get(name)) for name in _FIGURES}
        figures |= {"verdict": audit["verdict"], "first_hook": audit.get("first_hook")}
        return figures | {"logprob_gaps": [_number(gap) for gap in gaps]}
    except (TypeError, ValueError, OverflowError) as failure:
        raise refusal(f"has a figure that is not a number ({failure})") from None


def _audits(text: str) -> list[dict[str, Any]]:
    try:
        values = [json.loads(text)]
    except ValueError:
        values = [json.loads(line) for line in text.split("\n") if line.strip()]
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    return [value for value in values if isinstance(value, dict)]


def _number(value: Any) -> Any:
    return None if value is None else float(value)
