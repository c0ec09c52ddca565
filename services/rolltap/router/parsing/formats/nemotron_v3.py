"""Nemotron 3's reasoning, in which every reply starts.

A request can ask for reasoning that no answer follows to be returned as content.
"""

from collections.abc import Mapping
from typing import Any

from rolltap.router.parsing.formats.kinds import ReasoningFormat


def _recognises(source: str) -> bool:
    return "<think></think>" in source and "truncate_history_thinking" in source


def _may_be_content(kwargs: Mapping[str, Any]) -> bool:
    # The template tests enable_thinking for truthiness, so this does too.
    return not kwargs.get("enable_thinking", True) or bool(kwargs.get("force_nonempty_content"))


FORMAT = ReasoningFormat(
    opener="<think>", closer="</think>", recognises=_recognises, starts_inside=True, may_be_content=_may_be_content
)
