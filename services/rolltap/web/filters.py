"""The filters of the search page, from its address to SQL."""

import math
import re
from dataclasses import dataclass
from typing import Any

from rolltap.web.addresses import Address
from rolltap.web.measures import Measure
from rolltap.web.problems import bad_address
from rolltap.web.scope import NO_STEP, Scope

MAX_FILTERS = 16  # of each kind
COLUMNS = ("length", "mean_logprob", "step")
FINISH_REASONS = ("stop", "length", "abort")
KINDS = {"sampled": "NOT scored", "scored": "scored", "edited": "edited", "all": "1"}
PLACES = {"reply": ("text",), "prompt": ("prompt",), "both": ("text", "prompt")}


@dataclass(frozen=True)
class Bound:
    measure: Measure
    sign: str
    value: float

    def sql(self, parameters: dict[str, Any]) -> str:
        measure = self.measure.sql(parameters)
        parameters[name := f"bound{len(parameters)}"] = self.value
        return f"{measure} {self.sign} {{{name}:Float64}}"


def parse_bound(text: str) -> Bound:
    found = re.fullmatch(r"(.+?)(>=|<=|=|>|<)([^<=>]+)", text, re.DOTALL)
    try:
        if found and math.isfinite(value := float(found[3])):
            return Bound(Measure.parse(found[1], COLUMNS), found[2], value)
    except ValueError:
        pass
    raise bad_address(f"A filter is a measure, a sign and a number, such as score:reward>=0.5. {text!r} is not.")


def scope_condition(address: Address, parameters: dict[str, Any]) -> str:
    """The run, step, labels and kind. "High" and "low" are judged among the rollouts that meet these."""
    terms = [KINDS[address.choice("kind", KINDS, "sampled")]]
    if runs := address.every("run", 1):
        parameters["run"] = runs[0]
        terms.append("run = {run:String}")
    if address.text("step"):
        parameters["step"] = Scope.of(address).step
        terms.append("step IS NULL" if address.text("step") == NO_STEP else "step = {step:Int64}")
    for index, label in enumerate(filter(None, address.every("label", MAX_FILTERS))):
        name, equals, value = label.partition("=")
        if not (name and equals):
            raise bad_address(f"A label is NAME=VALUE, and {label!r} is not.")
        parameters |= {f"label{index}": name, f"value{index}": value}
        label_name = f"{{label{index}:String}}"
        terms.append(f"mapContains(labels, {label_name}) AND labels[{label_name}] = {{value{index}:String}}")
    return " AND ".join(terms)


def text_conditions(address: Address, parameters: dict[str, Any]) -> list[str]:
    terms = []
    places = PLACES[address.choice("in", PLACES, "reply")]
    if words := address.text("q"):
        parameters["words"] = words
        terms.append("(" + " OR ".join(_contains(place, words) for place in places) + ")")
    if finish := address.choice("finish", ("", *FINISH_REASONS), ""):
        parameters["finish"] = finish
        terms.append("finish_reason = {finish:String}")
    return terms


def _contains(column: str, words: str) -> str:
    """Whether the parameter `words` is in a column, in any case. The form for ASCII takes a third less time."""
    if words.isascii():
        return f"position(lower({column}), lower({{words:String}})) > 0"
    return f"positionCaseInsensitiveUTF8({column}, {{words:String}}) > 0"
