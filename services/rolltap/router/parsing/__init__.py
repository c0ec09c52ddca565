"""Splits a model's reply into reasoning, content and tool calls as its text arrives."""

from rolltap.router.parsing.formats import REASONING_FORMATS, TOOL_FORMATS, detect_formats
from rolltap.router.parsing.parser import ReplyParser

__all__ = ["REASONING_FORMATS", "TOOL_FORMATS", "ReplyParser", "detect_formats"]
