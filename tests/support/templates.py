"""Real chat templates, read from the installed trl package."""

import re
from importlib.metadata import distribution

from tests.support.models import tiny_tokenizer

_MARKER = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</?(?:think|tool_call|tool_response)>|\[gMASK]|<sop>")


def template_path(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


def family_tokenizer(name):
    """The tiny tokenizer with a real template, and a token for each of the template's markers."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template_path(name).read_text()
    tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    tokenizer.add_tokens(sorted(set(_MARKER.findall(tokenizer.chat_template))))
    return tokenizer
