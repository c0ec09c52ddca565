"""What SGLang's and vLLM's token routes share: options under `sampling_params`, and naming the stop that matched."""

from collections.abc import Sequence
from typing import TypeVar

from rolltap._wire.errors import RolltapError, unsupported
from rolltap._wire.messages import json_values
from rolltap.router.engines.options.translation import without_idle
from rolltap.router.fronts.http.bodies import Json, Strict, parse
from rolltap.router.fronts.http.fields import engine_fields
from rolltap.router.generation.generator import Generator
from rolltap.router.json_fields import read_json
from rolltap.router.model.vocabulary import Vocabulary
from rolltap.router.request import Request

Params = TypeVar("Params", bound=Strict)


def read_params(model: type[Params], given: Json) -> Params:
    return parse(model, {name: value for name, value in given.items() if value is not None}, "sampling_params")


def engine_options(top_level: Json, params: Strict) -> dict[str, str]:
    """The body's undeclared fields, with those of `params` where the caller put them."""
    nested = engine_fields(params, path="sampling_params.{}")
    return json_values(top_level | ({"sampling_params": nested} if nested else {}))


def check(generator: Generator, request: Request, prompt_count: int) -> None:
    """`Generator.check`, with a refusal that names the option inside `sampling_params`."""
    try:
        generator.check(request, prompt_count)
    except RolltapError as refusal:
        if refusal.field == "engine_options[sampling_params]" and refusal.reason == "UNSUPPORTED_FIELD":
            nested = read_json(request.engine_options["sampling_params"], "sampling_params")
            name = min(without_idle(json_values(nested)))
            raise unsupported(f"sampling_params.{name}", "rolltap's own worker has no such option") from None
        raise


def stop_string(vocabulary: Vocabulary, request: Request, token_ids: Sequence[int]) -> str | None:
    """The stop string that ended these tokens, if one did."""
    stops = request.sampling.stop
    # As during generation, the stop string that ends first wins, and then the longest.
    found: list[tuple[int, int, str]] = []
    for own, shown in (
        (stops, request.shown_tokens),
        (vocabulary.holding_special_tokens(stops), vocabulary.special_ids),
    ):
        text = vocabulary.decoder(frozenset(shown)).decode(token_ids, last=True) if own else ""
        found += [(text.find(stop) + len(stop) - len(text), -len(stop), stop) for stop in own if stop in text]
    return min(found)[2] if found else None
