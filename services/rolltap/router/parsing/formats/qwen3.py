"""Reasoning that the reply or the prompt opens with `<think>`."""

from rolltap.router.parsing.formats.kinds import ReasoningFormat


def _recognises(source: str) -> bool:
    return "<think>" in source or "</think>" in source


FORMAT = ReasoningFormat(opener="<think>", closer="</think>", recognises=_recognises, starts_inside=False)
