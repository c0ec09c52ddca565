"""DeepSeek R1's reasoning: the prompt opens `<think>`, so every reply starts inside it."""

import re

from rolltap.router.parsing.formats.kinds import ReasoningFormat

_SIGN_OF_A_CHOICE = re.compile(r"\b(if|elif|else)\b|</think>")


def _recognises(source: str) -> bool:
    """Whether the generation prompt opens reasoning, whatever the request says."""
    before, found, after = source.rpartition("add_generation_prompt")
    condition = before.rpartition("{%")[2] + after.partition("%}")[0]
    return bool(found) and "<think>" in after and "think" not in condition and not _SIGN_OF_A_CHOICE.search(after)


FORMAT = ReasoningFormat(opener="<think>", closer="</think>", recognises=_recognises, starts_inside=True)
