"""A constraint among the engine options is parsed once for each request."""

from dataclasses import replace

from rolltap.router.generation import constraints
from rolltap.router.request import Request


def test_a_request_is_parsed_once_and_a_changed_copy_is_parsed_again(monkeypatch):
    parsed, parse = [], constraints._options
    monkeypatch.setattr(constraints, "_options", lambda request: parsed.append(request) or parse(request))
    request = Request(engine_options={"regex": '"a+"'})
    own = constraints.with_own_constraint(request)
    constraints.check_constraint(request, own.constraint.field)
    assert constraints.with_own_constraint(request) is own
    assert (own.constraint.field, dict(own.engine_options), len(parsed)) == ("engine_options[regex]", {}, 1)
    assert constraints.with_own_constraint(replace(request, engine_options={"other": "1"})).constraint is None
