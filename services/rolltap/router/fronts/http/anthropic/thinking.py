"""Maps the options about thinking to a chat template's variables, and carries hidden thinking in a signature."""

import base64
import re
from typing import Literal

from rolltap._wire.errors import invalid, unsupported
from rolltap.router.fronts.http.anthropic.parts import read_block
from rolltap.router.fronts.http.bodies import Json, Strict

_SIGNATURE = "rolltap:"
# Anthropic's default for one model or another, which Claude Code always sends.
_DEFAULT_EFFORTS = ("medium", "high")
# Most templates name their switch `enable_thinking`. DeepSeek V3.1's and Kimi's is `thinking`.
_SWITCHES = {"enable_thinking": re.compile("enable_thinking"), "thinking": re.compile(r" thinking is (not )?defined")}


class Thinking(Strict):
    type: str = "adaptive"
    budget_tokens: int | None = None  # a target, which no template takes; max_tokens is the limit
    display: Literal["summarized", "omitted"] = "summarized"


def read_thinking(given: Json | None) -> Thinking:
    if given is None:
        return Thinking()
    return read_block(given, "thinking", dict.fromkeys(("enabled", "adaptive", "disabled"), Thinking))


def thinking_variables(source: str, thinking: Thinking, effort: str | None) -> dict[str, tuple[object, str]]:
    """Returns each variable to set for the template with this source, with its value and the field that asks for it."""
    variables: dict[str, tuple[object, str]] = {}
    switch = next((name for name, use in _SWITCHES.items() if use.search(source)), None)
    if switch and thinking.type != "adaptive":
        variables[switch] = thinking.type == "enabled", "thinking"
        if thinking.type == "disabled":  # there is no reasoning to spend effort on
            return variables
    if effort is not None and (effort not in _DEFAULT_EFFORTS or "reasoning_effort" in source):
        variables["reasoning_effort"] = effort, "output_config.effort"
    return variables


def sign(hidden: str) -> str:
    """The signature of a thinking block whose text leaves out `hidden`. It is not secret, and proves nothing."""
    return _SIGNATURE + base64.b64encode(hidden.encode()).decode()


def hidden_in(signature: str, path: str) -> str:
    """The thinking that `sign` put in the signature of a block that has no text."""
    if signature and not signature.startswith(_SIGNATURE):
        raise unsupported(path, "only the service that made it can read its thinking; leave the block out")
    try:
        return base64.b64decode(signature.removeprefix(_SIGNATURE), validate=True).decode()
    except ValueError:
        raise invalid(path, "it has been altered") from None
