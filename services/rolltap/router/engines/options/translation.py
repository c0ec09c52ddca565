"""Puts each of a request's `engine_options` where an HTTP engine reads it, under that engine's name, or refuses it.

Both engines nest their sampling options under `sampling_params`. A caller may give a documented option in that object
or beside it. An option that neither engine documents stays where the caller put it.
"""

import hashlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import orjson

from rolltap._wire.errors import converting, invalid, unsupported
from rolltap.router.engines.options import grammars
from rolltap.router.engines.options.fixed_fields import check_fixed
from rolltap.router.engines.options.names import IDLE, OURS, READ_THE_OUTPUT, SGLANG, UNAVAILABLE, VLLM, OptionNames
from rolltap.router.request import Request

_TOP, _NESTED = "engine_options[{}]", "engine_options[sampling_params].{}"
_DOCUMENTED = grammars.NAMES.union(OURS, *(each.body | each.params | {*each.aliases} for each in (SGLANG, VLLM)))


def read_options(request: Request, names: OptionNames) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the options for the top of the engine's request, and the options for its `sampling_params`."""
    body: dict[str, Any] = {}
    params: dict[str, Any] = {}
    for given, value, path in _given(request):
        field = path.format(given)
        if given in UNAVAILABLE:
            check_fixed({given: value}, UNAVAILABLE, path)
            continue
        if given not in _DOCUMENTED:
            (params if path == _NESTED else body)[given] = value
            continue
        for name, translated in _translated(given, value, field, names):
            start = (request.phase_start or 0) if name in grammars.NAMES else 0
            if request.resumed_tokens > start and name in READ_THE_OUTPUT:
                raise unsupported(field, f"{names.engine} cannot apply it to a rollout that another worker began")
            if name in ("min_tokens", "min_new_tokens"):
                if type(translated) is not int or translated < 0:
                    raise invalid(field, "must be an integer, at least 0")
                translated = max(translated - request.resumed_tokens, 0)
            place = params if name in names.params else body
            if name == "structured_outputs":
                for key, each in translated.items():
                    _set_once(place.setdefault(name, {}), key, each, field)
            else:
                _set_once(place, name, translated, field)
    if request.cache_salt:  # vLLM refuses a long salt, and one with a slash
        _set_once(body, "cache_salt", hashlib.sha256(request.cache_salt.encode()).hexdigest(), "cache_salt")
    return body, params


def without_idle(options: Mapping[str, str]) -> dict[str, str]:
    """Drops the options whose value asks for nothing. rolltap's own worker refuses any option that remains."""

    def is_idle(name: str, value: Any) -> bool:
        if name == "sampling_params" and isinstance(value, dict):
            return all(is_idle(key, each) for key, each in value.items())
        return name in IDLE and (value is None or value in IDLE[name])

    return {name: text for name, text in options.items() if not is_idle(name, json.loads(text))}


def _given(request: Request) -> Iterator[tuple[str, Any, str]]:
    """Yields each option's name and value, and the format string that makes an error's field from the name."""
    if request.sampling.min_tokens:
        yield "min_tokens", request.sampling.min_tokens, "sampling.{}"
    for name, text in sorted(request.engine_options.items()):
        with converting(field := _TOP.format(name)):
            value = orjson.loads(text)
        if name != "sampling_params":
            yield name, value, _TOP
        elif isinstance(value, dict):
            yield from ((key, each, _NESTED) for key, each in value.items())
        else:
            raise invalid(field, "must be a JSON object")


def _translated(name: str, value: Any, field: str, names: OptionNames) -> list[tuple[str, Any]]:
    """Translates a documented option to the engine's own options. Returns none if the value asks for nothing."""
    if value is None:
        return []
    if name in grammars.NAMES:
        wanted = grammars.structured_outputs(name, value, field)
        if names is SGLANG:
            return [grammars.for_sglang(key, each, field) for key, each in wanted.items()]
        if "structural_tag" in wanted:
            wanted["structural_tag"] = grammars.as_text("structural_tag", wanted["structural_tag"], field)
        return [("structured_outputs", wanted)] if wanted else []
    name = names.aliases.get(name, name)
    if name in names.body or name in names.params:
        return [(name, value)]
    if name in OURS:
        raise unsupported(field, "it would replace a field that rolltap sets; use rolltap's own field")
    if value is False or value in ("", [], {}, *IDLE.get(name, ())):
        return []
    raise unsupported(field, f"{names.engine} has no such option")


def _set_once(place: dict[str, Any], name: str, value: Any, field: str) -> None:
    if place.setdefault(name, value) != value:
        raise invalid(field, f"another option gives {name} a different value")
