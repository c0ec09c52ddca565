"""Every reply starts in reasoning, which a request may ask to have as the content if no answer follows."""

from collections.abc import Mapping
from typing import Any

from rolltap.router.parsing.formats.kinds import ReasoningFormat


def _recognises(source: str) -> bool:
    return "<think></think>" in source and "truncate_history_thinking" in source


def _may_be_content(kwargs: Mapping[str, Any]) -> bool:
    # By truth, as the template tests enable_thinking.
    return not kwargs.get("enable_thinking", True) or bool(kwargs.get("force_nonempty_content"))


FORMAT = ReasoningFormat(
    opener="<think>", closer="</think>", recognises=_recognises, starts_inside=True, may_be_content=_may_be_content
)
