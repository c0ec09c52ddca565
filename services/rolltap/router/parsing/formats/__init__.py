"""The reasoning and tool formats by name. To add a format, give it a file here and a line in its table."""

from collections.abc import Mapping

from rolltap.router.parsing.formats import deepseek_r1, hermes, nemotron_v3, qwen3, qwen3_coder
from rolltap.router.parsing.formats.kinds import Format, ReasoningFormat, ToolFormat

# Detection takes the first format that recognises a template, so the more specific formats come first.
REASONING_FORMATS: Mapping[str, ReasoningFormat | None] = {
    "none": None,
    "nemotron_v3": nemotron_v3.FORMAT,
    "deepseek_r1": deepseek_r1.FORMAT,
    "qwen3": qwen3.FORMAT,
}
TOOL_FORMATS: Mapping[str, ToolFormat | None] = {
    "none": None,
    "qwen3_coder": qwen3_coder.FORMAT,
    "hermes": hermes.FORMAT,
}


def detect_formats(template_source: str) -> tuple[str, str]:
    """Returns the names of the reasoning format and the tool format that a chat template uses."""
    return _detect(REASONING_FORMATS, template_source), _detect(TOOL_FORMATS, template_source)


def _detect(formats: Mapping[str, Format | None], source: str) -> str:
    return next((name for name, form in formats.items() if form and form.recognises(source)), "none")
