"""Real chat templates, read from the installed trl package."""

import re
from functools import cache
from importlib.metadata import distribution

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from tests.support.models import tiny_tokenizer

_MARKER = re.compile(r"<[|\uff5c][\w\u2581]+[|\uff5c]>|</?(?:think|tool_call|tool_response)>|\[gMASK]|<sop>")
_ANY_MARKER = re.compile(
    rf"{_MARKER.pattern}|<\|\w+>|<\w+\|>|<\|\"\|>|\[/?[A-Z_]{{4,}}]|\uff5cDSML\uff5c|\[e~\[|]~b]"
    r"|</?(?:arg_key|arg_value|assistant|function_calls|minimax:tool_call)>"
)


def template_path(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja")


def family_tokenizer(name):
    """The tiny tokenizer with a real template, and a token for each of the template's markers."""
    tokenizer = tiny_tokenizer()
    tokenizer.chat_template = template_path(name).read_text()
    tokenizer.add_special_tokens({"bos_token": "<|begin_of_text|>"})
    tokenizer.add_tokens(sorted(set(_MARKER.findall(tokenizer.chat_template))))
    return tokenizer


def template_names():
    return sorted(path.stem for path in template_path("qwen3").parent.glob("*.jinja"))


def marked_tokenizer(source):
    """The tiny tokenizer with this template. Every marker is a special token, which a reply's text hides by default."""
    backend = Tokenizer.from_str(_tiny_backend())
    backend.add_special_tokens(sorted(set(_ANY_MARKER.findall(source)) | {"<s>", "</s>", "<|constrain|>"}))
    return PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=source)


@cache
def _tiny_backend():
    return tiny_tokenizer().backend_tokenizer.to_str()
