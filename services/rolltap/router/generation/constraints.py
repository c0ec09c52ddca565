"""Checks a request's constraint, and compiles its grammar."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from rolltap._wire.errors import invalid, unsupported
from rolltap._wire.messages import json_values
from rolltap.router.engines.options import grammars
from rolltap.router.grammar import constraint as constraints
from rolltap.router.grammar.phases import Grammar, Phase
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Request

T = TypeVar("T")

# The keys of vLLM's `structured_outputs` that rolltap applies itself.
_READERS = {
    "json": constraints.schema_constraint,
    "json_object": lambda _, field: constraints.any_object(field),
    "regex": constraints.regex_constraint,
    "choice": constraints.choice_constraint,
}


def with_own_constraint(request: Request) -> Request:
    """Moves a schema, regex or choices from the engine options to `constraint`, so that they work on every worker.

    They stay where they are beside any other grammar option, which only a stock server takes.
    """
    asked = _grammar_options(request)
    if not asked or any(key not in _READERS for key, _, _ in asked):
        return request
    return _once(_move_grammars, request)


def has_engine_grammar(request: Request) -> bool:
    return bool(_grammar_options(request))


def check_constraint(request: Request, field: str) -> None:
    """Refuses the options that contradict a constraint, which the field `field` asked for."""
    for name in ("min_tokens", "ignore_eos"):
        if getattr(request.sampling, name):
            raise unsupported(f"sampling.{name}", f"{field} decides where the output may end; set only one of them")
    for _, _, other in _grammar_options(with_own_constraint(request)):
        raise invalid(other, f"{field} constrains the text already; set only one of them")


async def compiled(request: Request, vocabulary: Vocabulary) -> Request:
    if request.new_phases:
        new_phases, field = request.new_phases
    elif constraint := request.constraint:
        new_phases, field = lambda: Phase(constraint.node), constraint.field
    else:
        return request
    return replace(request, grammar=await asyncio.to_thread(lambda: Grammar(new_phases(), field, vocabulary)))


def _once(work: Callable[[Request], T], request: Request) -> T:
    """Keeps the result with the request, since each check and each rollout asks for it, and a schema can be large."""
    if work not in request.derived:
        request.derived[work] = work(request)
    result: T = request.derived[work]
    return result


def _move_grammars(request: Request) -> Request:
    asked = _grammar_options(request)
    constraint = constraints.only(request.constraint, *(_READERS[key](value, field) for key, value, field in asked))
    options = _without_grammars(_once(_options, request))
    if isinstance(nested := options.get("sampling_params"), dict):
        options["sampling_params"] = _without_grammars(nested)
    return replace(request, constraint=constraint, engine_options=json_values(options))


def _options(request: Request) -> dict[str, Any]:
    return {name: json.loads(text) for name, text in request.engine_options.items()}


def _grammar_options(request: Request) -> list[tuple[str, Any, str]]:
    """Each grammar option that asks for something, as a key of `structured_outputs` with its value and its field."""
    return _once(_find_grammar_options, request) if request.engine_options else []


def _find_grammar_options(request: Request) -> list[tuple[str, Any, str]]:
    options = _once(_options, request)
    nested = options.get("sampling_params")
    places = {
        "engine_options[{}]": options,
        "engine_options[sampling_params].{}": nested if isinstance(nested, dict) else {},
    }
    return [
        (key, value, path.format(name))
        for path, given in places.items()
        for name in sorted(grammars.NAMES & given.keys())
        if given[name] is not None
        for key, value in grammars.structured_outputs(name, given[name], path.format(name)).items()
    ]


def _without_grammars(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if name not in grammars.NAMES}
