"""The reasoning and tool formats by name. To add a format, give it a file here and a line in its table."""

from collections.abc import Mapping, Sequence

from rolltap.router.parsing.formats import (
    deepseek_r1,
    deepseek_v3,
    gemma4,
    glm,
    gpt_oss,
    hermes,
    inkling,
    invoke,
    kimi,
    llama3,
    mistral,
    muse,
    nemotron_v3,
    pythonic,
    qwen3,
    qwen3_coder,
)
from rolltap.router.parsing.formats.kinds import ChannelFormat, Format, ReasoningFormat, ToolFormat

# Detection takes the first format that recognises a template, so the more specific formats come first.
REASONING_FORMATS: Mapping[str, ReasoningFormat | None] = {
    "none": None,
    "gemma4": gemma4.REASONING,
    "mistral": mistral.REASONING,
    "nemotron_v3": nemotron_v3.FORMAT,
    "deepseek_r1": deepseek_r1.FORMAT,
    "qwen3": qwen3.FORMAT,
}
TOOL_FORMATS: Mapping[str, ToolFormat | None] = {
    "none": None,
    "qwen3_coder": qwen3_coder.FORMAT,
    "hermes": hermes.FORMAT,
    "glm": glm.FORMAT,
    "deepseek_v41": invoke.DEEPSEEK_V41,
    "deepseek_v32": invoke.DEEPSEEK_V32,
    "deepseek_v4": invoke.DEEPSEEK_V4,
    "deepseek_v3": deepseek_v3.FORMAT,
    "kimi_k2": kimi.FORMAT,
    "minimax_m2": invoke.MINIMAX,
    "mistral": mistral.TOOLS,
    "gemma4": gemma4.TOOLS,
    "llama3": llama3.FORMAT,
    "olmo3": pythonic.OLMO3,
    "lfm2": pythonic.LFM2,
}
# Each of these covers both reasoning and calls, so the parser flags do not name them.
CHANNEL_FORMATS: Sequence[ChannelFormat] = (muse.FORMAT, gpt_oss.FORMAT, inkling.FORMAT)


def detect_formats(template_source: str) -> tuple[str, str]:
    """Returns the names of the reasoning format and the tool format that a chat template uses."""
    return _detect(REASONING_FORMATS, template_source), _detect(TOOL_FORMATS, template_source)


def _detect(formats: Mapping[str, Format | None], source: str) -> str:
    return next((name for name, form in formats.items() if form and form.recognises(source)), "none")
