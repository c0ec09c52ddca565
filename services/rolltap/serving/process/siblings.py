"""One process's place among several that share a service's ports. Imports only the standard library."""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Siblings:
    index: int  # the first process, 0, starts the others
    first_socket: Path  # the first process serves its HTTP routes here too, so that the others can pass requests on
    metrics: dict[int, str] = field(default_factory=dict)  # in the first process: each other process's metrics address

    @property
    def is_first(self) -> bool:
        return self.index == 0
