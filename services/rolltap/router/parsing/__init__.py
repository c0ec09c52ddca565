"""Splits a model's reply into reasoning, content and tool calls as its text arrives."""

from rolltap.router.parsing.channels import ChannelParser
from rolltap.router.parsing.formats import CHANNEL_FORMATS, REASONING_FORMATS, TOOL_FORMATS, detect_formats
from rolltap.router.parsing.parser import ReplyParser

__all__ = ["CHANNEL_FORMATS", "REASONING_FORMATS", "TOOL_FORMATS", "ChannelParser", "ReplyParser", "detect_formats"]
