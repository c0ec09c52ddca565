"""Reads what `rolltap audit --json` printed."""

import json
from pathlib import Path
from typing import Any

from rolltap.client import RequestRecord
from rolltap.serving.process.startup import StartupError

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
        audits = _objects([json.loads(data)])
    except OSError as failure:
        raise refusal(f"cannot be read ({failure.strerror})") from None
    except (ValueError, RecursionError) as failure:
        raise refusal(f"is not JSON ({failure})") from None

    # A session's report has the request id of one of its turns, so look among the turns first.
    audits = [turn for each in audits for turn in _objects(each.get("turns"))] + audits
    audit = next((each for each in audits if each.get("request_id") == record.request_id), None)
    if audit is None:
        raise refusal("holds no audit of this request")
    gaps = audit.get("logprob_gaps") or []
    output = range(len(record.prompt_token_ids), len(record.all_token_ids))
    positions = _list(audit.get("logprob_positions")) or output  # an audit leaves out other weights' tokens
    if not isinstance(gaps, list) or len(gaps) not in (0, len(positions)):
        raise refusal(f"needs logprob_gaps for {len(positions)} output tokens")
    if not all(isinstance(position, int) and position in output for position in positions):
        raise refusal("has logprob_positions outside the request's output")
    by_position = dict(zip(positions, gaps, strict=False))
    if not isinstance(audit.get("verdict"), str):
        raise refusal("has no verdict")
    remarks = [*(cause.get("text") for cause in _objects(audit.get("causes"))), *_list(audit.get("notes"))]
    words = {
        "verdict": audit["verdict"],
        "first_hook": str(audit.get("first_hook") or ""),
        "remarks": [text for text in remarks if isinstance(text, str) and text not in audit["verdict"]],
    }
    try:
        figures = {name: _number(audit.get(name)) for name in _FIGURES}
        return words | figures | {"logprob_gaps": [_number(by_position.get(at)) for at in output if gaps]}
    except (TypeError, ValueError, OverflowError) as failure:
        raise refusal(f"has a figure that is not a number ({failure})") from None


def _objects(value: Any) -> list[dict[str, Any]]:
    return [each for each in _list(value) if isinstance(each, dict)]


def _list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def _number(value: Any) -> Any:
    return None if value is None else float(value)
