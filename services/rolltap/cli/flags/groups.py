"""Lets several commands share a group of flags, which each command receives as a single argument."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Group:
    """Marks a command's parameter as `Annotated[T, Group(read)]`.

    The parameters of `read` become the flags, and `read` builds the T from their values.
    """

    read: Callable[..., object]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that typer sees each group's flags in place of the group's parameter."""
    groups: dict[str, tuple[Group, list[str]]] = {}
    parameters: list[inspect.Parameter] = []
    for parameter in inspect.signature(command).parameters.values():
        group = next(
            (each for each in getattr(parameter.annotation, "__metadata__", ()) if isinstance(each, Group)), None
        )
        if group is None:
            parameters.append(parameter)
        else:
            flags = inspect.signature(group.read).parameters
            groups[parameter.name] = group, [*flags]
            parameters += flags.values()

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, (group, flags) in groups.items():
            values[name] = group.read(**{flag: values.pop(flag) for flag in flags})
        command(**values)

    signature = inspect.Signature([each.replace(kind=each.KEYWORD_ONLY) for each in parameters])
    vars(run)["__signature__"] = signature
    run.__annotations__ = {each.name: each.annotation for each in parameters}
    return run
